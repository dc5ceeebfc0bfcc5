#include "ucx/worker.h"

namespace kvside::ucx {

Worker::Worker(const Context& context) : context_(context) {
  const ucp_worker_params_t worker_params{.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                          .thread_mode = UCS_THREAD_MODE_SERIALIZED};
  ucp_worker_h worker = nullptr;
  check(ucp_worker_create(context.get(), &worker_params, &worker), "make a worker");
  worker_.reset(worker);
  check(ucp_worker_get_efd(worker, &fd_), "wait for events");
  ucp_worker_attr_t about{.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
  check(ucp_worker_query(worker, &about), "tell its address");
  address_.assign(reinterpret_cast<const char*>(about.address), about.address_length);
  ucp_worker_release_address(worker, about.address);
}

Worker::~Worker() {
  close_all();
  for (const Time deadline = Clock::now() + Millis(200); Clock::now() < deadline;) {
    if (!progress() && closing_.empty()) break;
  }
  // Their requests and keys are the worker's memory.
  closing_.clear();
}

void Worker::connect(uint64_t id, const Key& key) {
  const ucp_ep_params_t params{.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                             UCP_EP_PARAM_FIELD_ERR_HANDLER,
                               .address = reinterpret_cast<const ucp_address_t*>(key.worker_address.data()),
                               .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                               .err_handler = {[](void* self, ucp_ep_h handle, ucs_status_t /*status*/) {
                                                 auto& worker = *static_cast<Worker*>(self);
                                                 const auto found = worker.by_handle_.find(handle);
                                                 if (found != worker.by_handle_.end())
                                                   worker.failed_.push_back(found->second);
                                               },
                                               this}};
  was_used_ = true;
  ucp_ep_h handle = nullptr;
  if (ucp_ep_create(worker_.get(), &params, &handle) != UCS_OK) return;
  Endpoint& endpoint = endpoints_[id] = {handle, key.arena_address};
  by_handle_[handle] = id;
  if (key.rkey.empty()) return;
  if (ucp_rkey_h rkey = nullptr; ucp_ep_rkey_unpack(handle, key.rkey.data(), &rkey) == UCS_OK) {
    endpoint.rkey.reset(rkey);
  } else {
    close(id);
  }
}

void Worker::close(uint64_t id) {
  auto closed = endpoints_.extract(id);
  if (!closed) return;
  has_lost_a_peer_ = true;
  by_handle_.erase(closed.mapped().handle);
  const ucp_request_param_t params{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
  closed.mapped().closure.emplace(ucp_ep_close_nbx(closed.mapped().handle, &params));
  closing_.insert(std::move(closed));
}

void Worker::close_all() {
  while (!endpoints_.empty()) close(endpoints_.begin()->first);
}

Operation Worker::get(uint64_t id, uint64_t from, char* to, uint64_t size) {
  const Endpoint& open = endpoints_.at(id);
  // UCX 1.13 ignores the handle, and finds the same registration in its cache.
  ucp_request_param_t params{.memh = context_.registration_of(to)};
  if (params.memh != nullptr) params.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH;
  return Operation(ucp_get_nbx(open.handle, to, size, open.arena_address + from, open.rkey.get(), &params));
}

bool Worker::progress() {
  const bool active = ucp_worker_progress(worker_.get()) != 0 || !failed_.empty();
  if (active && !has_lost_a_peer_) refusals_ = 0;
  for (const uint64_t id : std::exchange(failed_, {})) close(id);
  const auto has_closed = [](const auto& entry) { return entry.second.closure->status() != UCS_INPROGRESS; };
  return std::erase_if(closing_, has_closed) != 0 || active;
}

bool Worker::arm() {
  if (!failed_.empty()) return false;
  refusals_ = ucp_worker_arm(worker_.get()) == UCS_ERR_BUSY ? refusals_ + 1 : 0;
  if (refusals_ == 0) has_lost_a_peer_ = false;
  if (refusals_ == 1) first_refusal_ = Clock::now();
  return refusals_ == 0;
}

// A worker also refuses throughout a long transfer, so progress starts the count again. After a close it does not:
// other peers' traffic would hide a jam.
bool Worker::is_jammed(Millis patience) const {
  constexpr uint64_t kRefusalsLeast = 1000;
  return refusals_ >= kRefusalsLeast && Clock::now() - first_refusal_ > patience;
}

}  // namespace kvside::ucx
