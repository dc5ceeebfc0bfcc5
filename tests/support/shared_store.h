// An object store in a folder, and sidecars that share it.
#pragma once

#include <nlohmann/json.hpp>

#include "support/disk_node.h"

namespace kvside::test {

class SharedStore {
 public:
  explicit SharedStore(std::string store_size = "64MiB") : size(std::move(store_size)) {}

  [[nodiscard]] Words flags(Words more = {"--size", "8MiB"}) const {
    more.insert(more.end(), {"--object-store", "file://" + scratch / "", "--object-store-size", size});
    return more;
  }
  [[nodiscard]] std::filesystem::path dir() const { return scratch / "kvside-store"; }
  // Those whose names begin so, in order.
  [[nodiscard]] std::vector<std::filesystem::path> files(std::string_view start = "data") const {
    auto all = files_in(dir());
    std::erase_if(all, [&](const auto& file) { return !file.filename().native().starts_with(start); });
    return all;
  }
  [[nodiscard]] uint64_t bytes() const {
    uint64_t sum = 0;
    for (const auto& file : files("")) {
      std::error_code has_gone;
      if (const uint64_t one = std::filesystem::file_size(file, has_gone); !has_gone) sum += one;
    }
    return sum;
  }

  // A node stores pattern(key, size) under each key, and leaves.
  void fill(const Words& keys, size_t object_size, const Words& more = {"--size", "64MiB"}) const {
    Sidecar node(flags(more));
    if (!is_up(node)) throw Error(KVS_TIMEOUT, "the catalog never loads");
    Client(node.dir()).store(keys, object_size);
    if (node.stop() != 0) throw Error(KVS_SYSTEM, "the stop failed: {}", node.process().err());
  }
  [[nodiscard]] static bool is_up(const Sidecar& node) {
    return eventually([&] { return report(node, "stats").at("object_store_state") == "up"; });
  }
  [[nodiscard]] static bool has_written(const Sidecar& node) {
    return is_up(node) && eventually([&] { return node.stat("object_store_backlog") == 0; });
  }

  Scratch scratch;
  std::string size;
};

// It has loaded the catalog.
struct StoreNode : Sidecar {
  explicit StoreNode(const SharedStore& store, const Words& more = {"--size", "8MiB"}) : Sidecar(store.flags(more)) {
    if (!SharedStore::is_up(*this)) throw Error(KVS_TIMEOUT, "the catalog never loads: {}", process().err());
  }

  Client client{dir()};
};

}  // namespace kvside::test
