// A reader's way to one owner: its streams, its rails, and the reads whose fragments it deals to them.
//
// A stream asks for fragments, and brings either their bytes or their places, which a rail then reads. What a stream or
// a rail still owes when it fails goes to the others. A read is reported as ended only when nothing can write to its
// ranges any more. Any thread may call.
#pragma once

#include "payload/landing.h"
#include "payload/shared.h"

namespace kvside::payload {

struct Read {
  uint64_t transfer, number;  // For the engine's user, and for the owner.
  std::string read_request;   // A probe has none.
  ReadOptions options;
  Landing landing;
  std::shared_ptr<void> memory;  // What a probe lands in.

  uint64_t sequence = 0;
  Landed::State state = Landed::State::kRunning;
  bool is_waiting = options.may_wait;  // Until the owner has answered, the read asks for one fragment only.
  size_t writers = 0;
  std::map<size_t, uint64_t> asked_on;  // The streams' connections that have carried its ask.
  // A fragment that failed its checksum is asked for again. A refusal then shows that its source had gone.
  std::optional<uint64_t> suspect;
};

class Route : public std::enable_shared_from_this<Route> {
 public:
  enum class Mode { kUnknown, kStreams, kOneSided };

  static std::shared_ptr<Route> make(Shared& shared, const Door& door);
  Route(Shared& shared, const Door& door);

  // Returns false if the route has closed.
  bool start(const std::shared_ptr<Read>& read);
  void cancel(uint64_t transfer);
  void close();
  // Makes the streams and rails that are due, also with no read.
  void connect();
  [[nodiscard]] Mode mode() const;
  [[nodiscard]] bool is_closed() const;
  // The addresses and ports of this node that are in use, and those at the owner.
  [[nodiscard]] std::string describe() const;
  // Why the last stream failed.
  [[nodiscard]] std::string trouble() const;

  // ---- For the receivers. These throw if the owner breaks the protocol. ----

  // Returns false if the stream is to close.
  bool take_messages(size_t index, bool is_open, std::string& messages);
  void take_answer(size_t index, const Header& header, std::string_view data);
  // Null if the fragment is not wanted. Otherwise its ranges may be written until the next call for this stream.
  const Landing* begin_writing(size_t index, const Header& header, bool is_unwanted);
  // Follows every begin_writing(). The fragment is whole if there are sums.
  void end_writing(size_t index, const Header& header, bool has_moved, std::optional<Landing::Sums> sums);
  void stream_lost(size_t index, std::string_view cause);

 private:
  class Watchdog;
  enum class State { kClosed, kOpening, kOpen, kClosing };

  struct Flight {
    std::shared_ptr<Read> read;
    Fragment fragment;
    uint64_t owed;  // Nothing, if the owner may take any time.
    bool is_one_sided;
  };
  // What streams and rails have in common.
  struct Carrier {
    void owe(uint64_t bytes, Time now) {
      if (owed == 0) heard = now;
      owed += bytes;
    }
    [[nodiscard]] bool is_alive() const { return state == State::kOpening || state == State::kOpen; }
    [[nodiscard]] bool is_due(Time now) const { return state == State::kClosed && now >= retry_at; }

    State state = State::kClosed;
    uint64_t id = 0;  // Of its connection.
    uint64_t owed = 0;
    Time heard, retry_at;
  };
  struct Stream : Carrier {
    size_t path = 0;
    Waker waker;
    std::string messages;
    std::map<std::pair<uint64_t, uint64_t>, Flight> flights;  // By the read's number and the position.
    std::shared_ptr<Read> writing;
  };
  struct Rail : Carrier {
    size_t card = 0, far_card = 0;
  };

  // All of these need the lock.
  void deal(Time now);
  Stream* stream_with_room();
  void get(Stream& stream, const std::shared_ptr<Read>& read, Time now);
  void enqueue(const std::shared_ptr<Read>& read);
  Flight* answered(Stream& stream, const Header& header, Time now);
  static Flight land(Stream& stream, const Header& header);
  void give_back(const Flight& flight);
  void arrived(const Flight& flight, Landing::Sums sums, uint32_t owners_checksum);
  void end(Read& read, Landed::State state);
  void report(Read& read);
  void shut();

  void dial(Time now);
  [[nodiscard]] bool is_spare(const Stream& stream) const { return has_spare_ && &stream == &streams_.back(); }
  static void send(Stream& stream, const Header& header, std::string_view data = "");
  void drop_stalled_streams(Time now);
  Actor::Next watch();
  Time close_idle_streams(Time now);

  // route_rails.cpp
  void take_keys(std::string_view data, Time now);
  void join(Time now);
  void probed(size_t index, uint64_t id, bool has_worked);
  void read_places(Stream& stream, const Header& header, std::string_view places, Time now);
  void rail_done(size_t index, uint64_t id, const Flight& flight, bool has_worked, uint32_t owners_checksum);
  void close_rail(Rail& rail, Time retry_at);
  void check_rails(Time now);
  void drop_stalled_rails(Time now);
  void do_without_rails(std::string_view cause, Time now);

  Shared& shared_;
  const Millis stall_ = shared_.settings.stall;
  const Door door_;
  std::vector<NetworkPath> paths_;
  bool has_spare_ = false;  // The last path, and the last stream, serve only while no other does.
  const size_t first_loop_ = shared_.loops.take_turn();

  mutable std::mutex mutex_;
  bool is_closed_ = false;
  Mode mode_ = shared_.cards.empty() ? Mode::kStreams : Mode::kUnknown;
  std::vector<Stream> streams_;
  Stream* greeter_ = nullptr;  // The owner's keys, and its ends of the rails, last as long as this stream.
  std::optional<std::vector<ucx::Key>> keys_;
  std::vector<Rail> rails_;
  std::string trouble_;

  std::map<uint64_t, std::shared_ptr<Read>> reads_;                         // By transfer, until they are reported.
  std::map<std::pair<uint64_t, uint64_t>, std::shared_ptr<Read>> undealt_;  // By queue and sequence.
  uint64_t last_queue_ = 0, last_sequence_ = 0, last_connection_ = 0;
  std::vector<uint64_t> finished_;  // The owner hears of these with the next ask.
  size_t reads_owed_ = 0;           // Those that do not wait.
  Time heard_;
  Waker watchdog_;
  Time watch_due_ = Actor::kWhenWoken;
  enum class Watching { kNothing, kStalls, kProgress } watching_ = Watching::kNothing;
};

}  // namespace kvside::payload
