#include "net/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>

#include "base/error.h"

namespace kvside {
namespace {

// A record has 16 KiB, and a system call for each would cost as much as its encryption.
constexpr int kTlsBufferBytes = 256 << 10;

std::string openssl_reason() {
  const char* reason = ERR_reason_error_string(ERR_peek_error());
  ERR_clear_error();
  return reason != nullptr ? reason : "no reason given";
}

void check_openssl(bool has_worked) {
  if (!has_worked) throw Error(KVS_SYSTEM, "OpenSSL cannot set up TLS 1.3: {}", openssl_reason());
}

unsigned copy_secret(const Secret& secret, unsigned char* to, unsigned room) {
  return secret.bytes.copy(reinterpret_cast<char*>(to), room);
}

}  // namespace

Tls::Tls(uint64_t bytes_per_key) : bytes_per_key_(bytes_per_key), context_(SSL_CTX_new(TLS_method()), SSL_CTX_free) {
  SSL_CTX* const context = context_.get();
  check_openssl(context != nullptr && SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) == 1 &&
                SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") == 1 &&
                SSL_CTX_set_num_tickets(context, 0) == 1);
  SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
  SSL_CTX_set_mode(context, SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER | SSL_MODE_ENABLE_PARTIAL_WRITE);
  // Every message has a length, so a connection that is cut short never passes for a whole one.
  SSL_CTX_set_options(context, SSL_OP_IGNORE_UNEXPECTED_EOF);
}

void Tls::admit(const std::vector<Secret>& secrets) {
  const std::lock_guard lock(mutex_);
  auto before = std::exchange(admitted_, {});
  for (const Secret& secret : secrets) {
    const auto& kept = before[secret.name];
    admitted_[secret.name] = kept && kept->bytes == secret.bytes ? kept : std::make_shared<const Secret>(secret);
  }
}

TlsSession::TlsSession(const Tls& tls, int socket, std::shared_ptr<const Secret> secret, bool reads_ahead)
    : tls_(tls), shown_(std::move(secret)), secret_(shown_), ssl_(SSL_new(tls.context_.get()), SSL_free) {
  SSL* const ssl = ssl_.get();
  check_openssl(ssl != nullptr && SSL_set_fd(ssl, socket) == 1 && SSL_set_app_data(ssl, this) == 1);
  if (reads_ahead) {
    SSL_set_default_read_buffer_len(ssl, kTlsBufferBytes);
    SSL_set_read_ahead(ssl, 1);
  }
  if (shown_) {
    SSL_set_connect_state(ssl);
    // No certificate is trusted, so an end that shows one in place of the secret fails.
    SSL_set_verify(ssl, SSL_VERIFY_PEER, nullptr);
    SSL_set_psk_client_callback(
        ssl, [](SSL* own, const char* /*hint*/, char* name, unsigned name_room, unsigned char* key, unsigned key_room) {
          const Secret& shown = *static_cast<TlsSession*>(SSL_get_app_data(own))->shown_;
          name[shown.name.copy(name, name_room - 1)] = '\0';
          return copy_secret(shown, key, key_room);
        });
    return;
  }
  SSL_set_accept_state(ssl);
  SSL_set_psk_server_callback(ssl, [](SSL* own, const char* name, unsigned char* key, unsigned key_room) {
    TlsSession& session = *static_cast<TlsSession*>(SSL_get_app_data(own));
    const std::lock_guard lock(session.tls_.mutex_);
    const auto found = session.tls_.admitted_.find(name);
    if (found == session.tls_.admitted_.end()) return 0U;
    session.secret_ = found->second;
    return copy_secret(*found->second, key, key_room);
  });
}

void TlsSession::check_wait(int result) const {
  const int error = SSL_get_error(ssl_.get(), result);
  if (error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE) return;
  // While OpenSSL 3.0 changes the key, it does not notice that our own buffer has to wait.
  if (error == SSL_ERROR_SYSCALL && SSL_want_write(ssl_.get()) && BIO_should_retry(SSL_get_wbio(ssl_.get())) != 0)
    return;
  const std::string reason = openssl_reason();
  if (error == SSL_ERROR_SSL) throw Error(KVS_DENIED, "TLS failed: {}", reason);
  throw Error(KVS_PEER_FAILED, "the connection was closed");
}

bool TlsSession::shake_hands() {
  SSL* const ssl = ssl_.get();
  if (const int result = SSL_do_handshake(ssl); result != 1) return check_wait(result), false;
  if (SSL_session_reused(ssl) != 1) throw Error(KVS_DENIED, "TLS failed: the secret was not used");
  if (shown_) return true;
  // The end that was called sends the payload.
  std::unique_ptr<BIO, decltype(&BIO_free)> buffer(BIO_new(BIO_f_buffer()), BIO_free);
  check_openssl(buffer && BIO_set_write_buffer_size(buffer.get(), kTlsBufferBytes) == 1);
  BIO_up_ref(SSL_get_rbio(ssl));
  SSL_set0_wbio(ssl, BIO_push(buffer.release(), SSL_get_rbio(ssl)));
  return true;
}

size_t TlsSession::read(std::span<char> into) {
  size_t size = 0;
  if (SSL_read_ex(ssl_.get(), into.data(), into.size(), &size) != 1) check_wait(0);
  return size;
}

size_t TlsSession::write(std::string_view bytes) {
  size_t size = 0;
  if (SSL_write_ex(ssl_.get(), bytes.data(), bytes.size(), &size) != 1) return check_wait(0), 0;
  if ((bytes_under_key_ += size) >= tls_.bytes_per_key_) {
    check_openssl(SSL_key_update(ssl_.get(), SSL_KEY_UPDATE_NOT_REQUESTED) == 1);
    bytes_under_key_ = 0;
  }
  return size;
}

bool TlsSession::flush() {
  BIO* const out = SSL_get_wbio(ssl_.get());
  if (BIO_flush(out) == 1) return true;
  if (BIO_should_retry(out) == 0) throw Error(KVS_PEER_FAILED, "the connection was closed");
  return false;
}

}  // namespace kvside
