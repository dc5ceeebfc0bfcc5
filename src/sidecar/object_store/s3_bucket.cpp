// The object store in a bucket of S3, or of a server that speaks S3's protocol.
#include <fmt/format.h>

#include <boost/algorithm/string.hpp>
#include <pugixml.hpp>
#include <thread>

#include "sidecar/object_store/aws.h"

namespace kvside::object_store {
namespace {

// As in the standard mode of AWS's libraries, with shorter pauses, since a lock may be waiting.
constexpr unsigned kTries = 3;
constexpr uint64_t kFirstPauseMsMax = 100;
// A key has up to 1,024 bytes, and the names of the files take some 120.
constexpr size_t kPrefixBytesMax = 800;

bool may_pass(const HttpReply& reply) {
  if (reply.status == 400) return xml_value(reply.text, "Code") == "RequestTimeout";
  return reply.status == 0 || reply.status == 408 || reply.status == 429 ||
         (reply.status >= 500 && reply.status != 507);
}

class S3Bucket final : public Bucket {
 public:
  S3Bucket(const std::string& bucket, std::string prefix) : prefix_(std::move(prefix)) {
    if (const std::string endpoint = aws_.endpoint("S3"); !endpoint.empty()) {
      url_ = fmt::format("{}/{}/", endpoint, bucket);
    } else if (boost::all(bucket, boost::is_lower() || boost::is_digit() || boost::is_any_of("-"))) {
      url_ = fmt::format("https://{}.s3.{}/", bucket, aws_.domain());
    } else {  // AWS's certificate does not cover a name with dots.
      url_ = fmt::format("https://s3.{}/{}/", aws_.domain(), bucket);
    }
  }

  // libcurl 7.88 signs the query as it is, so the parameters are in order.
  void list(const std::string& after, const std::function<void(std::string_view)>& visit, Tether& tether) override {
    std::string token;
    do {
      const std::string url = fmt::format("{}?{}delimiter=%2F&list-type=2&prefix={}&start-after={}", url_,
                                          token.empty() ? "" : "continuation-token=" + escape(token) + "&",
                                          escape(prefix_), escape(prefix_ + after));
      const HttpReply reply = send([&] { return HttpRequest{.url = url}; }, tether);
      pugi::xml_document document;
      const bool is_whole = document.load_buffer(reply.text.data(), reply.text.size());
      const pugi::xml_node page = document.child("ListBucketResult");
      if (reply.status != 200) fail("list", reply);
      if (!is_whole || !page) throw Error(KVS_SYSTEM, "cannot list: the reply is not S3's");
      for (const pugi::xml_node file : page.children("Contents")) {
        const std::string_view key = file.child_value("Key");
        if (key.starts_with(prefix_)) tether.advance([&] { visit(key.substr(prefix_.size())); });
      }
      const std::string last = std::exchange(token, page.child_value("NextContinuationToken"));
      if (!page.child("IsTruncated").text().as_bool()) return;
      if (token == last) token.clear();
    } while (!token.empty());
    throw Error(KVS_SYSTEM, "cannot list: the server does not say where its listing goes on");
  }

  // A retry asks for what has not come yet.
  void get(const std::string& name, uint64_t offset, uint64_t size, const Sink& sink, Tether& tether) override {
    const uint64_t end = offset + size;
    const Sink part = [&](std::string_view bytes) {
      if (bytes.size() > end - offset) throw Error(KVS_SYSTEM, "cannot read: the server sends more than the range");
      sink(bytes);
      offset += bytes.size();
    };
    const auto make = [&] {
      return HttpRequest{
          .url = url_ + prefix_ + name, .headers = {fmt::format("Range: bytes={}-{}", offset, end - 1)}, .part = &part};
    };
    const HttpReply reply = send(make, tether);
    // The range may be the whole file.
    if (reply.status == 200 && offset == 0 && reply.text.size() == end) tether.advance([&] { part(reply.text); });
    if (offset == end) return;
    if (reply.status == 206 || reply.status == 416) throw Error(KVS_CORRUPT, "the file is cut short");
    if (is_missing(reply)) throw Error(KVS_NOT_FOUND, "the file has gone");
    fail("read", reply);
  }

  void put(const std::string& name, const Body& body, Tether& tether) override {
    const HttpReply reply =
        send([&] { return HttpRequest{.method = "PUT", .url = url_ + prefix_ + name, .body = &body}; }, tether);
    if (reply.status != 200) fail("write", reply);
  }

  void remove(const std::string& name, Tether& tether) override {
    const HttpReply reply = send([&] { return HttpRequest{.method = "DELETE", .url = url_ + prefix_ + name}; }, tether);
    if (reply.status != 204 && reply.status != 200 && !is_missing(reply)) fail("delete", reply);
  }

 private:
  static bool is_missing(const HttpReply& reply) {
    return reply.status == 404 && xml_value(reply.text, "Code") != "NoSuchBucket";
  }

  [[noreturn]] static void fail(const char* what, const HttpReply& reply) {
    const std::string region = reply.status == 301 ? "; set AWS_REGION to the bucket's" : "";
    throw Error(reply.status == 403 ? KVS_DENIED : KVS_SYSTEM, "cannot {}: {}{}", what, cause_of(reply), region);
  }

  HttpReply send(const std::function<HttpRequest()>& make, Tether& tether) {
    for (unsigned tries = 1;; ++tries) {
      const Credentials credentials = aws_.credentials(http_, tether);
      HttpRequest request = make();
      request.signer = &credentials;
      request.region = aws_.region();
      ++requests;
      HttpReply reply = http_.send(request, tether);
      if (const std::string code = reply.status / 100 == 4 ? xml_value(reply.text, "Code") : "";
          code.find("Token") != std::string::npos || code == "InvalidAccessKeyId" || code == "SignatureDoesNotMatch") {
        aws_.doubt();
      }
      if (tries == kTries || tether.is_cut() || !may_pass(reply)) return reply;
      std::this_thread::sleep_for(Millis(random_id() % (kFirstPauseMsMax << (tries - 1))));
    }
  }

  Aws aws_;
  HttpClient http_{aws_.ca_file()};
  std::string url_, prefix_;
};

}  // namespace

// Other characters would need escapes, which libcurl 7.88 does not sign as S3 does.
std::shared_ptr<Bucket> s3_bucket(std::string_view place) {
  const std::string bucket(place.substr(0, place.find('/')));
  std::vector<std::string> parts;
  boost::split(parts, place, boost::is_any_of("/"));
  std::erase(parts, "");
  const auto is_plain = [](const std::string& part) {
    return boost::all(part, boost::is_alnum() || boost::is_any_of("-_.")) && part != "." && part != "..";
  };
  if (bucket.empty() || !std::ranges::all_of(parts, is_plain) || place.size() > kPrefixBytesMax) {
    throw Error(KVS_INVALID, "--object-store takes s3://BUCKET/PREFIX, of up to {} letters, digits and -_./",
                kPrefixBytesMax);
  }
  parts.emplace_back();
  return std::make_shared<S3Bucket>(bucket, fmt::to_string(fmt::join(parts.begin() + 1, parts.end(), "/")));
}

}  // namespace kvside::object_store
