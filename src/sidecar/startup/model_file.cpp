#include "sidecar/startup/model_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <utility>

#include "base/checksum.h"

namespace kvside {
namespace {

struct ModelHeader {
  std::array<char, 8> magic{'k', 'v', 's', 'i', 'd', 'e', 'M', '\0'};
  uint32_t version = 1;  // It changes with the meaning of a kind, a band or an epoch.
  uint32_t checksum = 0;
  uint64_t arena_id = 0;

  bool operator==(const ModelHeader&) const = default;
};

struct ModelImage {
  ModelHeader header;
  ReuseModel::Evidence evidence;
};
static_assert(sizeof(ModelImage) == 46112, "another layout needs another version");

ModelHeader header_for(const ReuseModel::Evidence& evidence, uint64_t arena_id) {
  return {.checksum = checksum(&evidence, sizeof evidence), .arena_id = arena_id};
}

// Whatever else may have the name, the sidecar neither follows it nor waits for it.
Fd open_model(const std::filesystem::path& path, int flags) {
  return Fd(open(path.c_str(), flags | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, S_IRUSR | S_IWUSR));
}

}  // namespace

ModelFile::ModelFile(std::filesystem::path path, uint64_t arena_id, ReuseModel& model)
    : path_(std::move(path)), arena_id_(arena_id), model_(model) {
  load();
  fits_saved_ = model_.fits();
}

void ModelFile::load() {
  ModelImage image;
  if (pread(open_model(path_, O_RDONLY).get(), &image, sizeof image, 0) == sizeof image &&
      image.header == header_for(image.evidence, arena_id_)) {
    model_.resume(image.evidence);
  }
}

// It writes in place, so a kill in the middle leaves a file that fails its checksum.
void ModelFile::save() noexcept {
  if (std::exchange(fits_saved_, model_.fits()) == model_.fits()) return;
  const ModelImage image{header_for(model_.evidence(), arena_id_), model_.evidence()};
  const Fd file = open_model(path_, O_WRONLY | O_CREAT);
  // Part of a file would only take room from the records.
  if (file && pwrite(file.get(), &image, sizeof image, 0) != sizeof image) unlink(path_.c_str());
}

}  // namespace kvside
