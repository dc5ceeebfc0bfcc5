// HTTP through libcurl, which also signs the requests. Threads may share a client, which keeps their connections open.
#pragma once

#include <string>
#include <vector>

#include "sidecar/object_store/bucket.h"

namespace kvside::object_store {

struct Credentials {
  std::string id, secret, token;
};

struct HttpRequest {
  const char* method = "GET";
  std::string url;
  std::vector<std::string> headers;
  const Credentials* signer = nullptr;  // For S3 in this region.
  std::string_view region;
  const Body* body = nullptr;
  const Sink* part = nullptr;  // Takes the body of a reply with the status 206.
};

struct HttpReply {
  long status = 0;   // 0 if no whole reply came.
  std::string text;  // The body, or why none came.
};

// A body that is small enough to keep.
Body body_of(std::string text);
// For a value in a query.
std::string escape(std::string_view text);

class HttpClient {
 public:
  // With no `ca_file`, the system's certificates count.
  explicit HttpClient(std::string ca_file);
  HttpClient(const HttpClient&) = delete;
  HttpClient& operator=(const HttpClient&) = delete;
  ~HttpClient();

  HttpReply send(const HttpRequest& request, Tether& tether);

 private:
  void* take_handle();

  std::string ca_file_;
  std::mutex mutex_;
  std::vector<void*> idle_;
};

}  // namespace kvside::object_store
