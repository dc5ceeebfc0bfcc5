// An operator's signed order to flush a namespace. Any peer can pass an order on, but making one takes the operator's
// key.
#pragma once

#include <sodium.h>

#include <array>
#include <boost/algorithm/hex.hpp>
#include <cstring>

#include "base/posix.h"

namespace kvside {

class Order {
 public:
  // `key` is the 32 bytes of a key file.
  Order(std::string_view key, std::string_view space, uint64_t issued_unix_ms) : issued_unix_ms_(issued_unix_ms) {
    std::array<unsigned char, crypto_sign_SECRETKEYBYTES> secret{};
    if (key.size() != crypto_sign_SEEDBYTES || sodium_init() < 0)
      throw Error(KVS_INVALID, "an operator's key has 32 bytes");
    crypto_sign_seed_keypair(signer_.data(), secret.data(), bytes_of(key));
    const std::string text = text_for(space);
    crypto_sign_detached(signature_.data(), nullptr, bytes_of(text), text.size(), secret.data());
  }
  explicit Order(std::string_view packed) {
    if (packed.size() != sizeof *this) throw Error(KVS_DENIED, "a flush of other nodes needs an operator's order");
    std::memcpy(static_cast<void*>(this), packed.data(), sizeof *this);
  }

  [[nodiscard]] std::string_view packed() const { return {reinterpret_cast<const char*>(this), sizeof *this}; }
  [[nodiscard]] bool is_for(std::string_view space) const {
    const std::string text = text_for(space);
    return crypto_sign_verify_detached(signature_.data(), bytes_of(text), text.size(), signer_.data()) == 0;
  }
  // What --operator takes. It is no secret.
  [[nodiscard]] std::string signer() const {
    return boost::algorithm::hex_lower(std::string(signer_.begin(), signer_.end()));
  }
  [[nodiscard]] uint64_t issued_unix_ms() const { return issued_unix_ms_; }

 private:
  static const unsigned char* bytes_of(std::string_view text) {
    return reinterpret_cast<const unsigned char*>(text.data());
  }
  [[nodiscard]] std::string text_for(std::string_view space) const {
    return fmt::format("kvside flush {} {}", issued_unix_ms_, space);
  }

  uint64_t issued_unix_ms_ = 0;
  std::array<unsigned char, crypto_sign_PUBLICKEYBYTES> signer_{};
  std::array<unsigned char, crypto_sign_BYTES> signature_{};
};
static_assert(sizeof(Order) == 104);

}  // namespace kvside
