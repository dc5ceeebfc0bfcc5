#include "ucx/card.h"

#include <numa.h>
#include <poll.h>
#include <pthread.h>

#include "base/fault.h"

namespace kvside::ucx {
namespace {

// In the middle of a transfer the thread naps, and is not woken by every completion.
constexpr std::chrono::microseconds kNap{10}, kTransferGap{300};
constexpr int kRenewalMs = 1000;
constexpr size_t kFlightsMax = 1024;
// Rails whose join never came, since their stream closed first.
constexpr uint64_t kLostJoinsMax = 64;

}  // namespace

void Card::start(std::span<char> arena, std::function<void(std::string)> registered) {
  thread_ = std::thread([this, arena, registered = std::move(registered)] {
    pthread_setname_np(pthread_self(), "kvsided-ucx");
    if (device_.numa_node >= 0) numa_run_on_node(device_.numa_node);
    try {
      fault("card.register");
      context_.register_arena(arena);
      key_ = std::make_shared<Key>(
          Key{reinterpret_cast<uintptr_t>(arena.data()), serving_->address(), context_.packed_rkey()});
    } catch (const Error& error) {
      return registered(error.what());
    }
    is_ready_ = true;
    registered("");
    run();
  });
}

Card::~Card() {
  post([this] { is_stopping_ = true; });
  if (thread_.joinable()) thread_.join();
}

std::shared_ptr<const Key> Card::lend_key() {
  const std::lock_guard lock(mutex_);
  return key_;
}

uint64_t Card::connect(const Key& key, Join& join) {
  const uint64_t rail = ++last_id_;
  {
    const std::lock_guard lock(mutex_);
    join = {++connects_[std::hash<std::string>()(key.worker_address)], reading_->address()};
    commands_.emplace_back([this, rail, key] { reading_->connect(rail, key); });
  }
  has_commands_.raise();
  return rail;
}

uint64_t Card::accept(std::shared_ptr<const Key> lent, Join join) {
  const uint64_t rail = ++last_id_;
  post([this, rail, lent = std::move(lent), join = std::move(join)] {
    if (lent != key_) return;
    uint64_t& made = accepts_[std::hash<std::string>()(join.worker_address)];
    for (const uint64_t end = std::min(join.count, made + kLostJoinsMax); made < end; ++made)
      serving_->connect(accepted_.emplace(rail, ++last_id_)->second, {.worker_address = join.worker_address});
  });
  return rail;
}

void Card::close(uint64_t rail) {
  post([this, rail] {
    reading_->close(rail);
    while (const auto endpoint = accepted_.extract(rail)) serving_->close(endpoint.mapped());
  });
}

void Card::read(uint64_t rail, std::vector<Get> gets, Done done) {
  post([this, rail, batch = Batch{std::move(gets), std::move(done)}]() mutable {
    reads_[rail].batches.push_back(std::move(batch));
  });
}

void Card::post(std::function<void()> command) {
  std::unique_lock lock(mutex_);
  commands_.push_back(std::move(command));
  if (commands_.size() != 1) return;
  lock.unlock();
  has_commands_.raise();
}

void Card::run() {
  std::vector<std::function<void()>> commands;
  for (Time last_active; !is_stopping_; commands.clear()) {
    {
      const std::lock_guard lock(mutex_);
      commands.swap(commands_);
    }
    for (const auto& command : commands) command();
    bool active = !commands.empty();
    for (Worker* worker : {reading_.get(), serving_.get()}) active |= worker->progress();
    for (auto& [rail, reads] : reads_) {
      active |= retire(rail, reads);
      active |= issue(rail, reads);
    }
    std::erase_if(reads_, [](const auto& entry) { return entry.second.batches.empty(); });

    if (active) {
      last_active = Clock::now();
    } else {
      Clock::now() - last_active < kTransferGap ? std::this_thread::sleep_for(kNap) : sleep();
    }
  }
  for (const auto& [rail, reads] : reads_) reading_->close(rail);
  // A batch may own the memory that it reads into.
  const Time deadline = Clock::now() + Millis(200);
  while (reading_->progress() && Clock::now() < deadline) continue;
}

bool Card::retire(uint64_t rail, Reads& reads) {
  const size_t before = reads.flights.size() + reads.batches.size();
  for (; !reads.batches.empty(); reads.batches.pop_front()) {
    Batch& batch = reads.batches.front();
    for (; batch.ended < batch.issued; ++batch.ended, reads.flights.pop_front()) {
      const ucs_status_t status = reads.flights.front().status();
      if (status == UCS_INPROGRESS) break;
      if (status != UCS_OK) reading_->close(rail);
      batch.has_failed |= status != UCS_OK;
    }
    const bool is_whole = !batch.has_failed && batch.ended == batch.gets.size();
    // The card may still write after a read has failed. Only the end of a forced close shows that it has stopped.
    if (!is_whole && (batch.ended < batch.issued || reading_->is_open(rail) || reading_->is_closing(rail))) break;
    batch.done(is_whole);
  }
  return reads.flights.size() + reads.batches.size() != before;
}

bool Card::issue(uint64_t rail, Reads& reads) {
  if (!reading_->is_open(rail)) return false;
  const size_t before = reads.flights.size();
  for (Batch& batch : reads.batches) {
    for (; batch.issued < batch.gets.size() && reads.flights.size() < kFlightsMax; ++batch.issued) {
      const Get& get = batch.gets[batch.issued];
      reads.flights.push_back(reading_->get(rail, get.from, get.to, get.size));
    }
  }
  return reads.flights.size() != before;
}

bool Card::is_jammed(const Worker& worker) const { return !device_.is_rdma && worker.is_jammed(2 * stall_); }

void Card::sleep() {
  for (std::unique_ptr<Worker>* worker : {&reading_, &serving_}) {
    if ((*worker)->arm()) continue;
    if (!is_jammed(**worker)) return;
    (*worker)->close_all();
    return renew(*worker);
  }
  std::array<pollfd, 3> fds{
      {{has_commands_.fd(), POLLIN, 0}, {reading_->fd(), POLLIN, 0}, {serving_->fd(), POLLIN, 0}}};
  // Over shared memory, nothing wakes a sender that has found the receiver's queue full.
  const int timeout = !reads_.empty()                                ? (device_.is_rdma ? -1 : 1)
                      : reading_->is_spent() || serving_->is_spent() ? kRenewalMs
                                                                     : -1;
  if (poll(fds.data(), fds.size(), timeout) == 0 && timeout == kRenewalMs) {
    if (reading_->is_spent()) renew(reading_);
    if (serving_->is_spent()) renew(serving_);
  }
  if (fds[0].revents != 0) has_commands_.clear();
}

// Only a worker's end gives its buffers back, and the queue pairs of a device that never reports their last completion.
void Card::renew(std::unique_ptr<Worker>& worker) {
  worker->keep();
  std::unique_ptr<Worker> other;
  try {
    other = std::make_unique<Worker>(context_);
  } catch (const Error&) {
    return worker->forget_refusals();
  }
  const std::lock_guard lock(mutex_);
  const bool serves = &worker == &serving_;
  if (!commands_.empty() || (serves && !is_jammed(*worker) && key_.use_count() != 1)) return;
  worker.swap(other);
  if (serves) {
    accepts_.clear();
    key_ = std::make_shared<Key>(Key{key_->arena_address, serving_->address(), key_->rkey});
  } else {
    connects_.clear();
    // A jammed worker never ends its reads. It is gone before they are retired, so it writes nothing after that.
    for (auto& [rail, reads] : reads_) {
      reads.flights.clear();
      for (Batch& batch : reads.batches) batch.has_failed |= std::exchange(batch.ended, batch.issued) != batch.issued;
    }
  }
}

}  // namespace kvside::ucx
