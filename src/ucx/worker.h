// A UCX worker with its endpoints. One thread uses it at a time.
#pragma once

#include <map>
#include <unordered_map>
#include <utility>
#include <vector>

#include "ucx/context.h"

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

// What another process needs to read an arena through one card.
struct Key {
  uint64_t arena_address = 0;
  std::string worker_address, rkey;
};

class Worker {
 public:
  explicit Worker(const Context& context);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker();

  [[nodiscard]] const std::string& address() const { return address_; }

  // Makes an endpoint with a number that was never used, and does not wait. With no rkey, the endpoint cannot read.
  void connect(uint64_t id, const Key& key);
  // Forces it shut. An endpoint that fails closes by itself.
  void close(uint64_t id);
  void close_all();
  [[nodiscard]] bool is_open(uint64_t id) const { return endpoints_.contains(id); }
  [[nodiscard]] bool is_closing(uint64_t id) const { return closing_.contains(id); }
  // It has had endpoints, and all have closed.
  [[nodiscard]] bool is_spent() const { return was_used_ && endpoints_.empty() && closing_.empty(); }
  // It is not spent again before its next endpoint has closed.
  void keep() { was_used_ = false; }
  // Needs an open endpoint. `from` is an offset in the other arena.
  Operation get(uint64_t id, uint64_t from, char* to, uint64_t size);

  // Returns whether anything happened.
  bool progress();
  // Returns false if there is work to do. Otherwise fd() becomes readable when there is.
  bool arm();
  // Whether arm() has found work at every call for so long. Over shared memory, a sender that is killed in mid-message
  // leaves a gap in the worker's queue, and the worker never again receives anything from anyone. And an endpoint waits
  // for ever for room in a dead receiver's queue, with all its reads, even after a forced close.
  [[nodiscard]] bool is_jammed(Millis patience) const;
  // The patience starts again.
  void forget_refusals() { refusals_ = 0; }
  [[nodiscard]] int fd() const { return fd_; }

 private:
  struct Endpoint {
    ucp_ep_h handle = nullptr;
    uint64_t arena_address = 0;
    std::unique_ptr<ucp_rkey, decltype(&ucp_rkey_destroy)> rkey{nullptr, ucp_rkey_destroy};
    std::optional<Operation> closure;
  };

  const Context& context_;
  std::string address_;
  std::map<uint64_t, Endpoint> endpoints_, closing_;
  std::unordered_map<ucp_ep_h, uint64_t> by_handle_;
  // UCX forbids closing an endpoint inside its callbacks, so they only leave a note.
  std::vector<uint64_t> failed_;
  int fd_ = -1;
  bool was_used_ = false;
  uint64_t refusals_ = 0;  // Of arm(), in a row.
  Time first_refusal_;
  bool has_lost_a_peer_ = false;  // Since arm() last succeeded.
  std::unique_ptr<ucp_worker, decltype(&ucp_worker_destroy)> worker_{nullptr, ucp_worker_destroy};
};

}  // namespace kvside::ucx
