#include "sidecar/object_store/keyring.h"

#include <openssl/evp.h>
#include <sodium.h>

#include <algorithm>
#include <cstring>

#include "base/posix.h"

namespace kvside::object_store {
namespace {

constexpr size_t kNonceBytes = crypto_aead_xchacha20poly1305_ietf_NPUBBYTES;
static_assert(kSealBytes == kNonceBytes + crypto_aead_xchacha20poly1305_ietf_ABYTES);

const unsigned char* raw(const char* bytes) { return reinterpret_cast<const unsigned char*>(bytes); }
unsigned char* raw(char* bytes) { return reinterpret_cast<unsigned char*>(bytes); }

Key derive(const Key& from, std::string_view purpose) {
  Key key;
  crypto_generichash(raw(key.bytes.data()), Key::kBytes, raw(purpose.data()), purpose.size(), raw(from.bytes.data()),
                     Key::kBytes);
  return key;
}

Key data_key_of(std::vector<Key> cluster_keys) {
  std::ranges::sort(cluster_keys, {}, &Key::bytes);
  Key key;
  for (const Key& each : cluster_keys) key = derive(each, "data " + key.bytes);
  return key;
}

void must_succeed(int result) {
  if (result != 1) throw Error(KVS_SYSTEM, "OpenSSL cannot run AES-256-GCM");
}

}  // namespace

std::string Key::seal(std::string_view text, std::string_view file) const {
  std::string sealed(text.size() + kSealBytes, '\0');
  randombytes_buf(sealed.data(), kNonceBytes);
  crypto_aead_xchacha20poly1305_ietf_encrypt(raw(sealed.data() + kNonceBytes), nullptr, raw(text.data()), text.size(),
                                             raw(file.data()), file.size(), nullptr, raw(sealed.data()),
                                             raw(bytes.data()));
  return sealed;
}

std::optional<std::string> Key::open(std::string_view sealed, std::string_view file) const {
  if (sealed.size() < kSealBytes) return std::nullopt;
  std::string text(sealed.size() - kSealBytes, '\0');
  const int failure = crypto_aead_xchacha20poly1305_ietf_decrypt(
      raw(text.data()), nullptr, nullptr, raw(sealed.data() + kNonceBytes), sealed.size() - kNonceBytes,
      raw(file.data()), file.size(), raw(sealed.data()), raw(bytes.data()));
  return failure == 0 ? std::optional(std::move(text)) : std::nullopt;
}

uint64_t Key::id() const {
  if (bytes == Key().bytes) return 0;
  uint64_t id = 0;
  std::memcpy(&id, derive(*this, "id").bytes.data(), sizeof id);
  return id | 1U;
}

// A pack's name is never used again, so its objects' numbers serve as nonces.
Cipher::Cipher(const Key& key, std::string_view file, Way way) : context_(EVP_CIPHER_CTX_new(), EVP_CIPHER_CTX_free) {
  if (!context_) throw std::bad_alloc();
  must_succeed(EVP_CipherInit_ex(context_.get(), EVP_aes_256_gcm(), nullptr, raw(derive(key, file).bytes.data()),
                                 nullptr, static_cast<int>(way)));
}

void Cipher::begin(uint64_t object) {
  std::array<unsigned char, 12> nonce{};
  std::memcpy(nonce.data(), &object, sizeof object);
  must_succeed(EVP_CipherInit_ex(context_.get(), nullptr, nullptr, nullptr, nonce.data(), -1));
}

void Cipher::apply(std::string_view from, char* to) {
  int size = 0;
  must_succeed(EVP_CipherUpdate(context_.get(), raw(to), &size, raw(from.data()), static_cast<int>(from.size())));
}

Cipher::Tag Cipher::make_tag() {
  Tag tag{};
  int size = 0;
  must_succeed(EVP_CipherFinal_ex(context_.get(), raw(tag.data()), &size));
  must_succeed(EVP_CIPHER_CTX_ctrl(context_.get(), EVP_CTRL_GCM_GET_TAG, kTagBytes, tag.data()));
  return tag;
}

bool Cipher::has_tag(Tag tag) {
  int size = 0;
  must_succeed(EVP_CIPHER_CTX_ctrl(context_.get(), EVP_CTRL_GCM_SET_TAG, kTagBytes, tag.data()));
  return EVP_CipherFinal_ex(context_.get(), raw(tag.data()), &size) == 1;
}

void Keyring::set(const ClusterKeys& keys) {
  if (sodium_init() < 0) throw Error(KVS_SYSTEM, "libsodium cannot start");
  cluster_keys_.clear();
  set_unix_ms_ = unix_ms();
  for (const auto& key : keys) {
    const Key alone = data_key_of({cluster_keys_.emplace_back(Key{key->storage_key})});
    if (cluster_keys_.size() == 1) learn(alone);
    if (data_keys_.emplace(alone.id(), alone).second) of_further_keys_.insert(alone.id());
  }
  learn(current_ = data_key_of(cluster_keys_));
  current_id_ = current_.id();
}

void Keyring::learn(const Key& key) {
  data_keys_.emplace(key.id(), key);
  of_further_keys_.erase(key.id());
}

const Key* Keyring::key_of(const FileName& name) const {
  if (name.kind == Kind::kKey) {
    const auto found = std::ranges::find(cluster_keys_, name.tag, &Key::id);
    return found != cluster_keys_.end() ? &*found : nullptr;
  }
  const auto found = data_keys_.find(name.key);
  return found != data_keys_.end() ? &found->second : nullptr;
}

const Key* Keyring::to_hand_on(uint64_t id) const {
  return first() == nullptr || id == data_key_of({*first()}).id() ? nullptr : key_of({.key = id});
}

}  // namespace kvside::object_store
