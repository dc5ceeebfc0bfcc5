// A UCX worker with its endpoints. One thread uses it at a time.
#pragma once

#include <map>
#include <unordered_map>
#include <utility>

#include "ucx/context.h"
#include "ucx/messenger.h"

namespace kvside::ucx {

// What a call of UCX returned. To destroy it does not end the operation.
class Operation {
 public:
  explicit Operation(ucs_status_ptr_t result) : result_(result) {}
  Operation(Operation&& other) noexcept : result_(std::exchange(other.result_, nullptr)) {}
  Operation& operator=(Operation&& other) noexcept {
    std::swap(result_, other.result_);
    return *this;
  }
  ~Operation() {
    if (UCS_PTR_IS_PTR(result_)) ucp_request_free(result_);
  }

  [[nodiscard]] ucs_status_t status() const {
    return UCS_PTR_IS_PTR(result_) ? ucp_request_check_status(result_) : UCS_PTR_STATUS(result_);
  }

 private:
  ucs_status_ptr_t result_;
};

// What another process needs to read an arena by RDMA.
struct Key {
  KeyHeader header{};
  std::string data;
};

class Worker final : public Messenger {
 public:
  explicit Worker(const Context& context);
  ~Worker() override;

  // Accepts connections there, and returns the port. Port 0 picks a free one.
  uint16_t listen(const SocketAddress& given);
  void receive(unsigned message, Receiver receiver) override;

  uint64_t connect(const Door& door) override;
  uint64_t connect(const Key& key);
  void close(uint64_t channel) override;
  [[nodiscard]] bool is_open(uint64_t channel) const override { return channels_.contains(channel); }
  [[nodiscard]] bool is_closing(uint64_t channel) const { return closing_.contains(channel); }
  [[nodiscard]] unsigned sends_in_flight(uint64_t channel) const override { return channels_.at(channel).sends; }

  [[nodiscard]] Key key() const;
  // get() and probe() need an open channel that was made from a key. The offsets are in the two arenas.
  Operation get(uint64_t channel, uint64_t from, uint64_t to, uint64_t size);
  // Reads one byte and drops it.
  Operation probe(uint64_t channel);

  bool progress() override;
  bool arm() override { return failed_.empty() && ucp_worker_arm(worker_.get()) != UCS_ERR_BUSY; }
  [[nodiscard]] int fd() const override { return fd_; }

 private:
  struct Channel {
    ucp_ep_h endpoint = nullptr;
    unsigned sends = 0;
    uint64_t arena_address = 0;
    std::unique_ptr<ucp_rkey, decltype(&ucp_rkey_destroy)> rkey{nullptr, ucp_rkey_destroy};
    std::optional<Operation> closure;
  };
  struct Send;

  uint64_t add_channel(ucp_ep_params_t params);
  // 0 if it is closed.
  [[nodiscard]] uint64_t channel_of(ucp_ep_h endpoint) const;
  void post(uint64_t channel, unsigned message, std::string_view header, const Pieces& data,
            const Guard& guard) override;

  const Context& context_;
  std::map<unsigned, std::pair<Worker*, Receiver>> receivers_;
  std::map<uint64_t, Channel> channels_, closing_;
  std::unordered_map<ucp_ep_h, uint64_t> by_endpoint_;
  uint64_t last_channel_ = 0;
  // UCX forbids making and closing endpoints inside some of its callbacks, so they only leave a note.
  std::vector<uint64_t> failed_;
  std::vector<ucp_conn_request_h> arrivals_;
  char probed_ = 0;
  int fd_ = -1;
  std::unique_ptr<ucp_worker, decltype(&ucp_worker_destroy)> worker_{nullptr, ucp_worker_destroy};
  std::unique_ptr<ucp_listener, decltype(&ucp_listener_destroy)> listener_{nullptr, ucp_listener_destroy};
};

}  // namespace kvside::ucx
