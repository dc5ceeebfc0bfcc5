#pragma once

#include "payload/route.h"

namespace kvside::payload {

// The reader's end of one stream. It sends what the route gives it, and puts the fragments that come in their place.
class Receiver final : public Actor {
 public:
  Receiver(std::shared_ptr<Route> route, size_t stream, Connection connection, Millis wake_interval)
      : route_(std::move(route)),
        stream_(stream),
        connection_(std::move(connection)),
        wake_interval_(std::max(wake_interval, Millis(1))) {}

  Next step() override;

 private:
  // These return whether there may be more.
  bool receive();
  bool receive_fragment(const Header& header);

  std::shared_ptr<Route> route_;
  size_t stream_;
  Connection connection_;
  Millis wake_interval_;  // On a slow link, it still sees the bytes come.
  std::string unsent_;
  Inbox inbox_;

  // Of the fragment that is arriving.
  uint64_t received_ = 0, missing_ = 0;
  bool is_unwanted_ = false;
  Slices into_;
  Landing::Sums sums_;
};

}  // namespace kvside::payload
