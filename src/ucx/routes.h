#pragma once

#include "base/posix.h"
#include "ucx/worker.h"

namespace kvside::ucx {

// The way to one owner: a channel over TCP and, once its key has come, a lane, which is a channel over RDMA.
struct Route {
  enum class Path { kUnknown, kTcp, kRdma };

  std::string host;
  uint64_t channel = 0, lane = 0;
  Path path = Path::kUnknown;  // The path of new asks. Asks are held back while it is unknown.
  std::vector<std::pair<AskHeader, std::string>> held;
  std::optional<Key> key;          // Kept until the lane is made from the key.
  std::optional<Operation> probe;  // A lane counts only after it has read something.
  Time opened;

  size_t reads = 0;  // The reads that are owed bytes now.
  Time heard;
};

// Connects a reader to owners, settles with each whether RDMA works, and closes a route as a whole.
class Routes {
 public:
  // `rdma` is null if there is none. Warnings are appended to.
  Routes(Messenger& tcp, Worker* rdma, bool demands_rdma, Millis stall, std::vector<std::string>& warnings);

  // `remote` names the process behind `door`.
  Route& open(uint64_t remote, const Door& door);
  // Null if that channel has been replaced or closed.
  Route* find(uint64_t remote, uint64_t channel);
  void ask(Route& route, AskHeader header, std::string data);
  void close(uint64_t remote);

  // Moves handshakes on, and closes routes that have failed or stalled. Returns whether any is waiting on the clock.
  bool sweep(Time now);

  [[nodiscard]] bool has_changed() const { return has_changed_; }
  std::map<uint64_t, Route::Path> take_paths();

 private:
  void shake_hands(Route& route, Time now);
  void do_without_rdma(Route& route, std::string_view cause, Time now);
  void settle(Route& route, Route::Path path, Time now);

  Messenger& tcp_;
  Worker* rdma_;
  bool demands_rdma_;
  Millis stall_;
  std::vector<std::string>& warnings_;
  std::map<uint64_t, Route> routes_;
  bool has_changed_ = false;
};

}  // namespace kvside::ucx
