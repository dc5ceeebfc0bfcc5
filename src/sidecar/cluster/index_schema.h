// What the nodes keep in the directory. docs/cluster.md describes it, and the "1" in each key is its version.
#pragma once

#include <unordered_map>

#include "shm/hash.h"
#include "sidecar/cluster/valkey.h"

namespace kvside {

// Stands for one key of one namespace, on every node.
using Hint = uint64_t;
inline Hint hint_of(std::string_view space, std::string_view key) { return hash_bytes(key, hash_bytes(space, 0)); }
inline size_t part_of(Hint hint) { return hint % Valkey::kParts; }
inline std::string hint_key(Hint hint) {
  return Valkey::key(part_of(hint), fmt::format("{:014x}", hint / Valkey::kParts));
}

// A node's id is a number, because the server stores a set of numbers compactly. The id survives a restart, as the
// node's objects do.
inline std::string node_number(const Address& address) { return std::to_string(hash_bytes(address.text(), 0) >> 1U); }

constexpr size_t kMembersPart = 0;
inline std::string members_key() { return Valkey::key(kMembersPart, "nodes"); }

struct Member {
  // Nothing if the text is not what text() gives. Later versions may add words.
  static std::optional<Member> parse(const std::string& text);
  [[nodiscard]] std::string text() const {
    return fmt::format("{} {} {:016x} {}", address.text(), role, incarnation, is_draining ? "draining" : "serving");
  }

  Address address;
  std::string role;
  uint64_t incarnation = 0;
  bool is_draining = false;
};
using Members = std::unordered_map<std::string, Member>;  // By number.

}  // namespace kvside
