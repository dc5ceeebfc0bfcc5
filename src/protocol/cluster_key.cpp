#include "protocol/cluster_key.h"

#include <sodium.h>

#include <boost/algorithm/hex.hpp>
#include <boost/endian/conversion.hpp>

#include "base/error.h"

namespace kvside {
namespace {

constexpr std::string_view kListenerSecretKey = "kvside listens with a known key.";
static_assert(kListenerSecretKey.size() == crypto_box_SECRETKEYBYTES && ClusterKey::kBytes == crypto_kdf_KEYBYTES);

const unsigned char* key_bytes(std::string_view key) { return reinterpret_cast<const unsigned char*>(key.data()); }

std::string subkey(std::string_view seed, uint64_t number) {
  std::string key(ClusterKey::kBytes, '\0');
  if (sodium_init() < 0) throw Error(KVS_SYSTEM, "libsodium cannot start");
  crypto_kdf_derive_from_key(reinterpret_cast<unsigned char*>(key.data()), key.size(), number, "kvsidekd",
                             key_bytes(seed));
  return key;
}

std::string public_key_of(std::string_view secret_key) {
  std::string key(crypto_box_PUBLICKEYBYTES, '\0');
  crypto_scalarmult_base(reinterpret_cast<unsigned char*>(key.data()), key_bytes(secret_key));
  return key;
}

std::string_view property_of(const zmq::message_t& frame, const char* name) {
  const char* value = zmq_msg_gets(frame.handle(), name);
  return value != nullptr ? value : "";
}

}  // namespace

ClusterKey::ClusterKey(std::string_view seed)
    : secret_key(subkey(seed, 1)),
      public_key(public_key_of(secret_key)),
      storage_key(subkey(seed, 3)),
      proof(boost::algorithm::hex_lower(subkey(seed, 2))) {}

void ClusterKey::show_on(zmq::socket_t& socket) const {
  socket.set(zmq::sockopt::curve_serverkey, public_key_of(kListenerSecretKey));
  socket.set(zmq::sockopt::curve_publickey, public_key);
  socket.set(zmq::sockopt::curve_secretkey, secret_key);
}

bool ClusterKey::is_proved_by(std::string_view shown) const { return is_same_secret(proof, shown); }

uint32_t ClusterKey::id() const { return boost::endian::load_big_u32(key_bytes(public_key)); }

std::string ClusterKey::fingerprint() const { return fmt::format("{:08x}", id()); }

std::string fingerprints_of(const ClusterKeys& keys) {
  std::string all;
  for (const auto& key : keys) all += (all.empty() ? "" : ",") + key->fingerprint();
  return all;
}

void listen_with_curve(zmq::socket_t& socket) {
  if (zmq_has("curve") == 0) throw Error(KVS_SYSTEM, "--cluster-key needs a libzmq that was built with CURVE");
  socket.set(zmq::sockopt::zap_domain, "kvside");
  socket.set(zmq::sockopt::curve_server, true);
  socket.set(zmq::sockopt::curve_secretkey, kListenerSecretKey);
}

std::string_view user_of(const zmq::message_t& frame) { return property_of(frame, "User-Id"); }

std::string_view host_of(const zmq::message_t& frame) { return property_of(frame, "Peer-Address"); }

bool is_same_secret(std::string_view left, std::string_view right) {
  return left.size() == right.size() && sodium_memcmp(left.data(), right.data(), left.size()) == 0;
}

}  // namespace kvside
