// Moves byte ranges between arenas, on threads of its own. It knows nothing of keys or leases.
//
// The calls only queue work and never wait. What comes of them is collected with take_news(). All but adopt() are for
// one thread.
#pragma once

#include <random>

#include "payload/serves.h"

namespace kvside::payload {

class Route;
struct Read;

class Engine {
 public:
  using ProbeRoom = std::array<char, size_t{16} << 20U>;

  // Only readers that prove one of the secrets are served, unless there is none. The cards register the arena in the
  // background.
  explicit Engine(Settings settings, const std::vector<Secret>& secrets = {});
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  [[nodiscard]] const Settings& settings() const { return shared_.settings; }
  // The best transport that this engine has, or what it reads `remote` with. That is "" until their handshake has
  // ended.
  [[nodiscard]] std::string_view transport() const;
  [[nodiscard]] std::string_view transport(uint64_t remote) const;
  [[nodiscard]] bool is_one_sided(uint64_t remote) const;
  // The owner's addresses, or this node's ports, that carry reads from `remote`.
  [[nodiscard]] std::string paths(uint64_t remote) const;
  // Why a read from there broke.
  [[nodiscard]] std::string trouble(uint64_t remote) const;

  // Readers that have proved another secret lose their streams.
  void admit(const std::vector<Secret>& secrets);
  // Serves a reader's connection, which does not block.
  void adopt(Fd socket);

  // `remote` names the process behind `door`. This makes the rails now, so that the first read need not wait for them.
  void connect(uint64_t remote, const Door& door);
  // The ranges belong to the engine until it reports the transfer's end, also after cancel().
  void read(uint64_t transfer, uint64_t remote, const Door& door, std::string read_request, std::vector<Range> into,
            ReadOptions options = {});
  // Fills the room with bytes of no meaning, and reports a checksum for each kFragmentBytes.
  void probe(uint64_t transfer, uint64_t remote, const Door& door, const std::shared_ptr<ProbeRoom>& room);
  void cancel(uint64_t transfer);
  void disconnect(uint64_t remote);

  // Each reader can make the engine keep only so much.
  void serve(const Asked& ask, uint64_t reader, uint64_t tag, std::vector<Range> from) {
    serves_.start(ask, reader, tag, std::move(from));
  }
  void refuse(const Asked& ask) { serves_.end(ask.number); }
  // The tag's ranges may be reused at once: no reader is told that what it got from them after this call is good.
  void stop_serving(uint64_t tag) { serves_.stop(tag); }

  // Readable while there is news.
  [[nodiscard]] int fd() const { return shared_.board.fd(); }
  News take_news();

 private:
  const std::shared_ptr<Route>& route_to(uint64_t remote, const Door& door);
  void start(uint64_t remote, const Door& door, const std::shared_ptr<Read>& read);

  Shared shared_;
  Serves serves_{shared_.board};
  std::map<uint64_t, std::shared_ptr<Route>> routes_, by_transfer_;
  // The owner tells the reads of all readers apart by their numbers.
  std::mt19937_64 numbers_{random_id()};
};

}  // namespace kvside::payload
