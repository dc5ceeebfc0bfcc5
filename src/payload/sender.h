#pragma once

#include <deque>

#include "payload/serves.h"

namespace kvside::payload {

// The owner's end of one stream. It answers each get once the read's ranges are known.
class Sender final : public Actor {
 public:
  Sender(Shared& shared, Serves& serves, Fd socket);
  ~Sender() override;

  Next step() override;

 private:
  struct Get {
    Header header;
    std::shared_ptr<const Serve> serve;  // Null if there is none.
  };

  // Returns whether there may be more.
  bool receive();
  void handle(const Header& header, const std::string& data);
  void take_get(const Header& header);
  void join(const Header& header, std::string_view data);
  void leave(uint64_t rail);
  void prepare_answers();
  // Returns the payload that follows the header.
  std::vector<std::string_view> answer(const Get& get);
  [[nodiscard]] std::optional<std::vector<std::string_view>> bytes_of(const Get& get) const;
  // Returns whether all that was prepared has left.
  bool send();

  Shared& shared_;
  Serves& serves_;
  Connection connection_;
  Time handshake_deadline_;
  Inbox inbox_;
  std::vector<std::vector<Get>> waiting_;  // By read, for the engine's user to answer its ask.
  size_t gets_ = 0;
  std::deque<Get> ready_;
  bool owes_keys_ = false;
  std::vector<std::shared_ptr<const ucx::Key>> keys_;          // Those that the reader has got.
  std::map<uint64_t, std::pair<ucx::Card*, uint64_t>> rails_;  // By the reader's number. They end with the stream.
  std::string messages_;
  Slices unsent_;
};

}  // namespace kvside::payload
