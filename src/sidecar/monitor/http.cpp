#include "sidecar/monitor/http.h"

#include <fcntl.h>
#include <microhttpd.h>

#include <nlohmann/json.hpp>

#include "protocol/dialer.h"
#include "protocol/messages.h"
#include "sidecar/loop/bind_port.h"
#include "sidecar/monitor/metrics.h"

namespace kvside {
namespace {

// A loop that takes this long over one request counts as stuck.
constexpr int kStuckAfterMs = 2000;
// One host can take only a part of the connections, so that it cannot shut out the probes.
constexpr unsigned kHttpConnectionsMax = 512, kHttpConnectionsPerHostMax = 64, kHttpIdleSeconds = 10;

class LoopClient {
 public:
  LoopClient(zmq::context_t& context, const std::string& endpoint) : socket_(context, zmq::socket_type::req) {
    socket_.set(zmq::sockopt::linger, 0);
    socket_.set(zmq::sockopt::rcvtimeo, kStuckAfterMs);
    socket_.connect(endpoint);
  }

  // Returns the reply's JSON.
  std::string ask(const Request& request) {
    zmq::message_t frame;
    if (!send_frame(socket_, encode(request), false) || !receive_frame(socket_, frame, zmq::recv_flags::none)) {
      throw Error(KVS_TIMEOUT, "the request loop has not answered in {} ms", kStuckAfterMs);
    }
    Reply reply;
    decode(frame.to_string_view(), reply);
    if (reply.status != KVS_OK) throw Error(to_status(reply.status), "{}", reply.error);
    return std::string(reply.json);
  }
  nlohmann::json report(std::string_view topic) {
    return nlohmann::json::parse(ask({.verb = "report", .topic = topic}));
  }

 private:
  zmq::socket_t socket_;
};

MHD_Result answer_http(void* http, MHD_Connection* connection, const char* path, const char* method,
                       const char* /*version*/, const char* /*body*/, size_t* /*body_size*/, void** /*state*/) {
  const bool reads =
      std::string_view(method) == MHD_HTTP_METHOD_GET || std::string_view(method) == MHD_HTTP_METHOD_HEAD;
  Http::Page page = reads ? static_cast<Http*>(http)->get(path)
                          : Http::Page{MHD_HTTP_METHOD_NOT_ALLOWED, "only GET and HEAD are served\n"};
  const std::unique_ptr<MHD_Response, void (*)(MHD_Response*)> response(
      MHD_create_response_from_buffer(page.text.size(), page.text.data(), MHD_RESPMEM_MUST_COPY), MHD_destroy_response);
  if (!response) return MHD_NO;
  MHD_add_response_header(response.get(), MHD_HTTP_HEADER_CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8");
  MHD_add_response_header(response.get(), MHD_HTTP_HEADER_ALLOW, "GET, HEAD");
  return MHD_queue_response(connection, page.status, response.get());
}

}  // namespace

Http::Http(const Address& address, std::string endpoint)
    : endpoint_(std::move(endpoint)), daemon_(nullptr, MHD_stop_daemon) {
  const Fd listener = bind_port(SocketAddress(address.host, address.port));
  sockaddr_storage bound{};
  auto* const generic = reinterpret_cast<sockaddr*>(&bound);
  if (socklen_t size = sizeof bound;
      listen(listener.get(), SOMAXCONN) != 0 || getsockname(listener.get(), generic, &size) != 0) {
    throw_errno("cannot listen on {}", address.text());
  }
  // The daemon closes the descriptor that it is given.
  daemon_.reset(MHD_start_daemon(MHD_USE_EPOLL_INTERNAL_THREAD | MHD_USE_ITC, 0, nullptr, nullptr, answer_http, this,
                                 MHD_OPTION_LISTEN_SOCKET, fcntl(listener.get(), F_DUPFD_CLOEXEC, 0),
                                 MHD_OPTION_CONNECTION_LIMIT, kHttpConnectionsMax, MHD_OPTION_PER_IP_CONNECTION_LIMIT,
                                 kHttpConnectionsPerHostMax, MHD_OPTION_CONNECTION_TIMEOUT, kHttpIdleSeconds,
                                 MHD_OPTION_END));
  if (!daemon_) throw_errno("cannot serve HTTP on {}", address.text());
  const SocketAddress place(generic);
  log(Level::kInfo, "serving /metrics, /healthz and /readyz on http://{}", Address{place.host(), place.port()}.text());
}

Http::Page Http::get(std::string_view path) {
  if (path != "/metrics" && path != "/healthz" && path != "/readyz") {
    return {MHD_HTTP_NOT_FOUND, "there are /metrics, /healthz and /readyz\n"};
  }
  // Filling a large arena can take minutes, and is no reason to be killed.
  if (const Phase now = phase; now != Phase::kServing) {
    return {path == "/healthz" ? unsigned{MHD_HTTP_OK} : MHD_HTTP_SERVICE_UNAVAILABLE,
            now == Phase::kStarting ? "starting\n" : "stopping\n"};
  }
  try {
    return ask_loop(path);
  } catch (const std::exception& error) {
    return {MHD_HTTP_SERVICE_UNAVAILABLE, fmt::format("{}\n", error.what())};
  }
}

Http::Page Http::ask_loop(std::string_view path) {
  LoopClient loop(context_, endpoint_);
  if (path == "/metrics")
    return {MHD_HTTP_OK, make_metrics([&](std::string_view topic) { return loop.report(topic); })};
  if (path == "/healthz") {
    loop.ask({.verb = "ping"});
  } else if (loop.report("stats").at("draining") == true) {
    return {MHD_HTTP_SERVICE_UNAVAILABLE, "draining\n"};
  }
  return {MHD_HTTP_OK, "ok\n"};
}

}  // namespace kvside
