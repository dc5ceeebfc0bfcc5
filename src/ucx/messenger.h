// What carries the messages of wire.h: UCX over TCP, or the tunnel. One thread uses it at a time.
#pragma once

#include <functional>
#include <memory>

#include "ucx/address.h"
#include "ucx/wire.h"

namespace kvside {
struct ClusterKey;
}

namespace kvside::ucx {

// A send keeps its guard until the send has ended. The guard owns the data, or its deleter reports that end.
using Guard = std::shared_ptr<const void>;
// The data of one message. UCX hands up to kPiecesMax of them to the kernel as they are, in one call.
using Pieces = std::vector<std::string_view>;
constexpr size_t kPiecesMax = 15;
// A link in each direction to each peer, and as many again that are dead but not yet known to be.
constexpr size_t kChannelsMax = 2048;

// Where a peer's engine is, and what opens it.
struct Door {
  Door(const SocketAddress& place) : address(place) {}  // NOLINT(google-explicit-constructor)

  SocketAddress address;
  // Both are empty in a cluster with no key.
  std::string secret;
  std::shared_ptr<const ClusterKey> key;
};

class Messenger {
 public:
  // `channel` is the one that the message came by, or 0 if that is closed. A receiver may send, but not close.
  using Receiver = std::function<void(std::string_view header, std::string_view data, uint64_t channel)>;

  Messenger() = default;
  Messenger(const Messenger&) = delete;
  Messenger& operator=(const Messenger&) = delete;
  virtual ~Messenger() = default;

  virtual void receive(unsigned message, Receiver receiver) = 0;

  // A channel is a connection's number, which is never used again. connect() does not wait.
  virtual uint64_t connect(const Door& door) = 0;
  // Forces it shut. A channel that fails closes by itself.
  virtual void close(uint64_t channel) = 0;
  [[nodiscard]] virtual bool is_open(uint64_t channel) const = 0;
  [[nodiscard]] virtual unsigned sends_in_flight(uint64_t channel) const = 0;

  // The messenger keeps `guard` for as long as it may read `data`.
  template <class Header>
  void send(uint64_t channel, unsigned message, const Header& header, const Pieces& data, const Guard& guard) {
    post(channel, message, {reinterpret_cast<const char*>(&header), sizeof header}, data, guard);
  }
  template <class Header>
  void send(uint64_t channel, unsigned message, const Header& header, std::string data = {}) {
    const auto owned = std::make_shared<std::string>(std::move(data));
    send(channel, message, header, Pieces{*owned}, owned);
  }

  // Calls receivers, and returns whether anything happened.
  virtual bool progress() = 0;
  // Returns false if there is work to do. Otherwise fd() becomes readable when there is.
  virtual bool arm() = 0;
  [[nodiscard]] virtual int fd() const = 0;

 private:
  virtual void post(uint64_t channel, unsigned message, std::string_view header, const Pieces& data,
                    const Guard& guard) = 0;
};

}  // namespace kvside::ucx
