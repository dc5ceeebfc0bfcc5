// Stores a file. A failure half way needs no abort, since closing the session frees its reservation.
#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>

#include "base/posix.h"
#include "base/size.h"
#include "kvctl/commands.h"
#include "kvctl/keys.h"
#include "kvctl/progress.h"

namespace kvctl {
namespace {

using kvside::Error;

constexpr size_t kStepBytes = size_t{1} << 20U;

class Input {
 public:
  explicit Input(const std::string& path)
      : name_(path == "-" ? "standard input" : path),
        fd_(path == "-" ? dup(STDIN_FILENO) : open(path.c_str(), O_RDONLY | O_CLOEXEC)) {
    struct stat status {};
    if (!fd_ || fstat(fd_.get(), &status) != 0) fail(errno);
    if (S_ISDIR(status.st_mode)) fail(EISDIR);
    // Small files count as streams, because those in /proc and /sys misstate their size.
    const off_t left = status.st_size - lseek(fd_.get(), 0, SEEK_CUR);
    if (S_ISREG(status.st_mode) && left > static_cast<off_t>(kStepBytes)) known_bytes_ = left;
  }

  // 0 where only reading to the end can tell.
  [[nodiscard]] size_t known_bytes() const { return known_bytes_; }

  void read_known(char* target) const {
    Progress progress("put", known_bytes_);
    size_t done = 0;
    while (const size_t count = read_some(target + done, std::min(kStepBytes, known_bytes_ - done))) {
      done += count;
      progress.advance(count);
    }
    char extra = 0;
    if (done != known_bytes_ || read_some(&extra, 1) != 0) {
      throw Error(KVS_INVALID, "{} changed its size while it was read", name_);
    }
  }

  [[nodiscard]] std::string read_stream(uint64_t bytes_max) const {
    std::string bytes;
    std::vector<char> step(kStepBytes);
    while (const size_t count = read_some(step.data(), step.size())) {
      bytes.append(step.data(), count);
      if (bytes.size() > bytes_max) {
        throw Error(KVS_NO_ROOM, "no room: {} is larger than the whole arena of {}; raise kvsided's --size", name_,
                    kvside::format_size(bytes_max));
      }
    }
    return bytes;
  }

 private:
  [[noreturn]] void fail(int cause) const {
    throw Error(KVS_INVALID, "cannot read {}: {}", name_, std::generic_category().message(cause));
  }

  size_t read_some(char* target, size_t size) const {
    const ssize_t count = TEMP_FAILURE_RETRY(read(fd_.get(), target, size));
    if (count < 0) fail(errno);
    return count;
  }

  std::string name_;
  kvside::Fd fd_;
  size_t known_bytes_ = 0;
};

}  // namespace

int run_put(const Arguments& arguments) {
  const auto keys = parse_keys(std::span(arguments.operands).first(1));
  const Input input(arguments.operands[1]);
  const Connection connection(arguments.endpoint);
  const auto views = as_bytes(keys);
  const kvs_batch batch = connection.batch(views);

  size_t size = input.known_bytes();
  kvs_status outcome = KVS_OK;
  if (size != 0) {
    kvs_slot slot{};
    kvs_id reservation = 0;
    check(kvs_reserve(connection.client(), &batch, &size, &slot, &reservation));
    if (slot.status == KVS_OK) input.read_known(static_cast<char*>(slot.data));
    check(kvs_commit(connection.client(), reservation, &outcome));
  } else {
    const std::string bytes = input.read_stream(stat_of(connection, "bytes_capacity"));
    size = bytes.size();
    const kvs_bytes value{bytes.data(), size};
    check(kvs_put(connection.client(), &batch, &value, &outcome));
  }

  const bool stored = outcome == KVS_OK;
  const std::string name = show_key(keys[0]);
  confirm(arguments.style, {{"key", name}, {"size", size}, {"stored", stored}},
          stored ? fmt::format("stored {} ({})", name, kvside::format_size(size))
                 : fmt::format("{} exists, and keeps its bytes", name));
  return kExitDone;
}

}  // namespace kvctl
