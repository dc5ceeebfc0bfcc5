#include "sidecar/object_store/http_client.h"

#include <curl/curl.h>
#include <openssl/crypto.h>

namespace kvside::object_store {
namespace {

constexpr long kBufferBytes = 512L << 10U;
// A page of a listing has 1,000 names, of up to 1,024 bytes each.
constexpr size_t kTextBytesMax = size_t{4} << 20U;

// What libcurl's callbacks share. No exception may pass through libcurl.
struct Exchange {
  size_t guarded(size_t result, size_t failure, const std::function<void()>& touch) {
    try {
      tether.advance(touch);
      return result;
    } catch (...) {
      thrown = std::current_exception();
      return failure;
    }
  }
  [[nodiscard]] long status() const {
    long code = 0;
    curl_easy_getinfo(handle, CURLINFO_RESPONSE_CODE, &code);
    return code;
  }

  static size_t receive(char* bytes, size_t /*one*/, size_t size, Exchange* self) {
    return self->guarded(size, 0, [&] {
      if (self->request.part != nullptr && self->status() == 206) return (*self->request.part)({bytes, size});
      if (self->text.append(bytes, size).size() > kTextBytesMax) throw Error(KVS_SYSTEM, "the reply is too long");
    });
  }
  static size_t send(char* bytes, size_t /*one*/, size_t size, Exchange* self) {
    size = std::min(size, self->request.body->size - self->sent);
    return self->guarded(size, CURL_READFUNC_ABORT, [&] {
      if (size == 0) return;
      if (self->sent == 0) self->stream = self->request.body->open();
      self->stream({bytes, size});
      self->sent += size;
    });
  }
  // libcurl starts again if the connection that it kept turns out to be closed.
  static int rewind(Exchange* self, curl_off_t offset, int /*origin*/) {
    self->sent = 0;
    return offset == 0 ? CURL_SEEKFUNC_OK : CURL_SEEKFUNC_FAIL;
  }
  static int should_stop(Exchange* self, curl_off_t /*a*/, curl_off_t /*b*/, curl_off_t /*c*/, curl_off_t /*d*/) {
    return self->tether.is_cut() ? 1 : 0;
  }

  CURL* handle;
  const HttpRequest& request;
  Tether& tether;
  std::string text;
  Stream stream;
  uint64_t sent = 0;
  std::exception_ptr thrown;
};

}  // namespace

Body body_of(std::string text) {
  const auto kept = std::make_shared<const std::string>(std::move(text));
  return {kept->size(), [kept] {
            return [kept, sent = size_t{0}](std::span<char> next) mutable {
              sent += kept->copy(next.data(), next.size(), sent);
            };
          }};
}

std::string escape(std::string_view text) {
  if (text.empty()) return "";
  const std::unique_ptr<char, decltype(&curl_free)> escaped(
      curl_easy_escape(nullptr, text.data(), static_cast<int>(text.size())), curl_free);
  if (!escaped) throw std::bad_alloc();
  return escaped.get();
}

HttpClient::HttpClient(std::string ca_file) : ca_file_(std::move(ca_file)) {
  // A request that hangs is left running at the exit, and may be inside OpenSSL.
  static const bool kIsReady =
      OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr) == 1 && curl_global_init(CURL_GLOBAL_DEFAULT) == CURLE_OK;
  if (!kIsReady) throw Error(KVS_SYSTEM, "libcurl cannot start");
}

HttpClient::~HttpClient() {
  for (CURL* handle : idle_) curl_easy_cleanup(handle);
}

void* HttpClient::take_handle() {
  const std::scoped_lock guard(mutex_);
  CURL* const handle = idle_.empty() ? curl_easy_init() : idle_.back();
  if (handle == nullptr) throw std::bad_alloc();
  if (!idle_.empty()) idle_.pop_back();
  return handle;
}

HttpReply HttpClient::send(const HttpRequest& request, Tether& tether) {
  const auto give_back = [this](CURL* used) {
    curl_easy_reset(used);
    const std::scoped_lock guard(mutex_);
    idle_.push_back(used);
  };
  std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers(nullptr, curl_slist_free_all);
  const auto add_header = [&](const std::string& line) {
    if (line.find_first_of("\r\n") != std::string::npos) throw Error(KVS_SYSTEM, "a token has several lines");
    headers.reset(curl_slist_append(headers.release(), line.c_str()));
  };
  const std::unique_ptr<CURL, decltype(give_back)> handle(take_handle(), give_back);
  const auto set = [&](CURLoption option, auto value) {
    if (const CURLcode code = curl_easy_setopt(handle.get(), option, value))
      throw Error(KVS_SYSTEM, "libcurl lacks an option: {}", curl_easy_strerror(code));
  };
  Exchange exchange{handle.get(), request, tether};

  set(CURLOPT_URL, request.url.c_str());
  set(CURLOPT_PROTOCOLS_STR, "http,https");
  set(CURLOPT_HTTP_VERSION, static_cast<long>(CURL_HTTP_VERSION_1_1));
  set(CURLOPT_CUSTOMREQUEST, request.method);
  set(CURLOPT_USERAGENT, "kvside/" KVSIDE_VERSION);
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_BUFFERSIZE, kBufferBytes);
  set(CURLOPT_WRITEFUNCTION, Exchange::receive);
  set(CURLOPT_NOPROGRESS, 0L);
  set(CURLOPT_XFERINFOFUNCTION, Exchange::should_stop);
  for (const CURLoption data : {CURLOPT_WRITEDATA, CURLOPT_READDATA, CURLOPT_SEEKDATA, CURLOPT_XFERINFODATA})
    set(data, &exchange);
  if (!ca_file_.empty()) set(CURLOPT_CAINFO, ca_file_.c_str());
  if (request.body != nullptr) {
    set(CURLOPT_UPLOAD, 1L);
    set(CURLOPT_INFILESIZE_LARGE, static_cast<curl_off_t>(request.body->size));
    set(CURLOPT_UPLOAD_BUFFERSIZE, kBufferBytes);
    set(CURLOPT_READFUNCTION, Exchange::send);
    set(CURLOPT_SEEKFUNCTION, Exchange::rewind);
  }
  if (const Credentials* signer = request.signer) {
    set(CURLOPT_AWS_SIGV4, fmt::format("aws:amz:{}:s3", request.region).c_str());
    set(CURLOPT_USERNAME, signer->id.c_str());
    set(CURLOPT_PASSWORD, signer->secret.c_str());
    // Every byte has a checksum or a tag of its own.
    add_header("x-amz-content-sha256: UNSIGNED-PAYLOAD");
    if (!signer->token.empty()) add_header("x-amz-security-token: " + signer->token);
  }
  for (const std::string& line : request.headers) add_header(line);
  set(CURLOPT_HTTPHEADER, headers.get());

  const CURLcode code = curl_easy_perform(handle.get());
  if (exchange.thrown) std::rethrow_exception(exchange.thrown);
  // A server may refuse an upload, and hang up before the body has gone.
  if (code != CURLE_OK && exchange.status() < 300) return {0, curl_easy_strerror(code)};
  return {exchange.status(), std::move(exchange.text)};
}

}  // namespace kvside::object_store
