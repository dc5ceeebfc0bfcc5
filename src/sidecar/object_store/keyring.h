// The keys of the object store, and what is done with them. docs/security.md gives the reasons.
//
// Files are written under a data key, which follows from the set of cluster keys that the writer holds. The store keeps
// each data key that is in use, sealed by the cluster's first key. So the files outlast a rotation, and a key that has
// been withdrawn opens none that are written later.
#pragma once

#include <openssl/types.h>

#include <map>
#include <set>

#include "protocol/cluster_key.h"
#include "sidecar/object_store/format.h"

namespace kvside::object_store {

struct Key {
  static constexpr size_t kBytes = 32;

  // A seal holds for one file's name. The key of a cluster that has none is all zeros, which leaves a checksum.
  [[nodiscard]] std::string seal(std::string_view text, std::string_view file) const;
  [[nodiscard]] std::optional<std::string> open(std::string_view sealed, std::string_view file) const;
  // Not secret. It is 0 for the key of all zeros.
  [[nodiscard]] uint64_t id() const;

  std::string bytes = std::string(kBytes, '\0');
};

// AES-256-GCM over the objects of one pack, each by itself, so that any range of them can be read.
class Cipher {
 public:
  enum class Way : uint8_t { kDecrypt, kEncrypt };
  using Tag = std::array<char, kTagBytes>;

  Cipher(const Key& key, std::string_view file, Way way);

  void begin(uint64_t object);
  void apply(std::string_view from, char* to);
  // One of these two ends each object.
  Tag make_tag();
  [[nodiscard]] bool has_tag(Tag tag);

 private:
  std::unique_ptr<EVP_CIPHER_CTX, void (*)(EVP_CIPHER_CTX*)> context_;
};

class Keyring {
 public:
  explicit Keyring(const ClusterKeys& keys) { set(keys); }

  // The data keys that it knows stay.
  void set(const ClusterKeys& keys);
  void learn(const Key& key);

  [[nodiscard]] const Key& current() const { return current_; }
  [[nodiscard]] uint64_t current_id() const { return current_id_; }
  // The key that seals the file. Null if this node lacks it.
  [[nodiscard]] const Key* key_of(const FileName& name) const;
  // The key that this node seals data keys by. Null if the cluster has none.
  [[nodiscard]] const Key* first() const { return cluster_keys_.empty() ? nullptr : &cluster_keys_.front(); }
  // The data key with this id, unless this node lacks it, or it follows from first() alone.
  [[nodiscard]] const Key* to_hand_on(uint64_t id) const;
  // Whether this node knows the data key only from a further cluster key, which may be the last one or the next.
  [[nodiscard]] bool is_of_further_key(uint64_t id) const { return of_further_keys_.contains(id); }
  [[nodiscard]] uint64_t set_unix_ms() const { return set_unix_ms_; }

 private:
  std::vector<Key> cluster_keys_;
  std::map<uint64_t, Key> data_keys_;
  Key current_;
  std::set<uint64_t> of_further_keys_;
  uint64_t current_id_ = 0, set_unix_ms_ = 0;
};

}  // namespace kvside::object_store
