// Moves byte ranges between arenas, on a thread of its own. It knows nothing of keys or leases.
//
// The calls only queue work and never wait. What comes of them is collected with take_news().
#pragma once

#include <mutex>
#include <thread>

#include "ucx/devices.h"
#include "ucx/reads.h"
#include "ucx/serves.h"

namespace kvside::ucx {

class Engine {
 public:
  struct News {
    std::vector<Asked> asked;
    std::vector<Landed> landed;
    std::vector<std::string> warnings;  // For the operator.
    size_t strangers = 0;               // Channels that were closed, since they showed no secret.
  };

  // Only readers that show one of the secrets are served, unless there is none.
  using Secrets = std::vector<std::string>;

  // Listens at `address`, where port 0 picks free ones. A channel that has reads but is quiet for `stall` counts as
  // broken.
  Engine(std::span<char> arena, const SocketAddress& address, const Devices& devices, Millis stall,
         Secrets secrets = {});
  // Does without UCX, and has no port.
  Engine(std::span<char> arena, std::unique_ptr<Messenger> tunnel, Millis stall, Secrets secrets);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  [[nodiscard]] uint16_t port() const { return port_; }

  // "rdma", "tcp" or "curve": what this engine has, or what it reads `remote` with. That is "" until their handshake
  // has ended.
  [[nodiscard]] const char* transport() const;
  [[nodiscard]] const char* transport(uint64_t remote) const;
  [[nodiscard]] bool uses_rdma(uint64_t remote) const { return transport(remote) == std::string_view("rdma"); }

  // Readers that have shown another lose their channels.
  void admit(Secrets secrets);

  // Does the RDMA handshake now, so that the first read need not wait for the handshake.
  void connect(uint64_t remote, const Door& door);
  // The ranges belong to the engine until it reports the transfer's end, also after cancel().
  void read(uint64_t transfer, uint64_t remote, const Door& door, std::string read_request, std::vector<Range> into,
            ReadOptions options = {});
  void cancel(uint64_t transfer);
  void disconnect(uint64_t remote);

  // Asks with the same tag on the same channel are served one after the other, in order.
  void serve(Asked ask, uint64_t tag, std::vector<Range> from);
  void refuse(const Asked& ask);
  // The tag's ranges may be reused at once: no reader is told that what it got from them after this call is good.
  void stop_serving(uint64_t tag);

  // Readable while there is news.
  [[nodiscard]] int fd() const { return has_news_.fd(); }
  News take_news();

 private:
  // UCX would join the two directions between a pair of workers into one connection, which either side could then
  // close under the other. So each direction has a worker.
  struct Rdma {
    Rdma(std::span<char> arena, const Devices& devices) : context(arena, Context::Network::kRdma, devices.rdma_ports) {}

    Context context;
    Worker reading{context}, serving{context};
  };

  void start(Secrets secrets);
  void post(std::function<void()> command);
  void run();
  void publish(std::vector<Landed>& landed);
  void sleep_until(Time due, Time now);

  std::unique_ptr<Context> context_;
  std::unique_ptr<Messenger> messenger_;
  std::unique_ptr<Rdma> rdma_;
  std::vector<Messenger*> workers_{messenger_.get()};
  std::vector<std::string> warnings_;
  Routes routes_;
  Reads reads_;
  Serves serves_;
  uint16_t port_ = 0;
  bool stopping_ = false;

  mutable std::mutex mutex_;
  std::vector<std::function<void()>> commands_;
  News news_;
  std::map<uint64_t, Route::Path> paths_;
  Signal has_commands_, has_news_;
  std::thread thread_;
};

}  // namespace kvside::ucx
