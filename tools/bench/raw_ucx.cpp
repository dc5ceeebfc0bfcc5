// The floor of a pull. UCX takes its settings from the environment, so each end is a process of its own. Both poll
// without rest during a round, and sleep between rounds.
#include <poll.h>
#include <sys/socket.h>
#include <ucp/api/ucp.h>

#include <cstring>
#include <deque>

#include "bench/floors.h"

namespace kvside::bench {
namespace {

using Method = UcxSettings::Method;

constexpr std::array kUcxCandidates{
    UcxSettings{"get, 256 KiB segments", Method::kGet, "256k", true},
    UcxSettings{"get, 1 MiB segments", Method::kGet, "1m", true},
    UcxSettings{"rendezvous, 256 KiB segments", Method::kRendezvous, "256k", false},
    UcxSettings{"rendezvous, 1 MiB segments", Method::kRendezvous, "1m", false},
    UcxSettings{"rendezvous by put, 256 KiB segments", Method::kRendezvous, "256k", true},
    UcxSettings{"rendezvous by put, 1 MiB segments", Method::kRendezvous, "1m", true},
    UcxSettings{"eager messages, 256 KiB segments", Method::kEager, "257k", false},
};
constexpr size_t kEagerBytes = 256 * kKiB, kTrialRounds = 5;
constexpr time_t kRoundSecondsMax = 60;

struct Order {
  size_t offset, bytes;
};

void check_ucx(ucs_status_t status) {
  if (status != UCS_OK) throw Error(KVS_SYSTEM, "UCX: {}", ucs_status_string(status));
}

std::array<Fd, 2> packet_pair() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) throw_errno("cannot make sockets");
  const timeval limit{.tv_sec = kRoundSecondsMax};
  setsockopt(ends[0], SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
  return {Fd(ends[0]), Fd(ends[1])};
}

void send_packet(const Fd& socket, const void* data, size_t size) {
  if (send(socket.get(), data, size, MSG_NOSIGNAL) < 0) throw_errno("cannot reach an end of raw UCX");
}

std::string receive_packet(const Fd& socket) {
  std::string packet(64 * kKiB, '\0');
  packet.resize(std::max<ssize_t>(0, recv(socket.get(), packet.data(), packet.size(), 0)));
  return packet;
}

template <class T>
bool receive_value(const Fd& socket, T& value) {
  return recv(socket.get(), &value, sizeof value, 0) == sizeof value;
}

// Its process is killed, so it releases nothing.
class UcxEnd {
 public:
  UcxEnd(const UcxSettings& settings, const Buffer& memory, const Fd& other)
      : method_(settings.method), memory_(memory), other_(other) {
    const std::initializer_list<std::pair<const char*, const char*>> variables{
        {"UCX_TLS", "tcp"},
        {"UCX_NET_DEVICES", "lo"},
        {"UCX_TCP_TX_SEG_SIZE", settings.segment},
        {"UCX_TCP_RX_SEG_SIZE", settings.segment},
        {"UCX_TCP_PUT_ENABLE", settings.tcp_put ? "y" : "n"},
        {"UCX_ZCOPY_THRESH", "8k"}};
    for (const auto& [name, value] : variables) setenv(name, value, 1);  // NOLINT(concurrency-mt-unsafe)
    // A fork does not inherit the page tables of shared memory.
    for (size_t at = 0; at < memory.size(); at += 4 * kKiB) (void)*static_cast<volatile char*>(memory.data() + at);

    const ucp_params_t params{.field_mask = UCP_PARAM_FIELD_FEATURES,
                              .features = method_ == Method::kGet ? UCP_FEATURE_RMA : UCP_FEATURE_AM};
    ucp_context_h context = nullptr;
    check_ucx(ucp_init(&params, nullptr, &context));
    const ucp_worker_params_t worker{};
    check_ucx(ucp_worker_create(context, &worker, &worker_));
    connect();
    share_memory(context);
    if (method_ == Method::kGet) return;
    const ucp_am_handler_param_t handler{
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .cb = land,
        .arg = this};
    check_ucx(ucp_worker_set_am_recv_handler(worker_, &handler));
  }

  // The owner's part: for each order, send the bytes or let them be read, until the reader says that it has them.
  int serve() {
    const size_t step = method_ == Method::kEager ? kEagerBytes : kLargeBytes;
    for (Order order{}; receive_value(other_, order); receive_packet(other_)) {
      for (size_t at = order.offset; method_ != Method::kGet && at < order.offset + order.bytes; at += step) {
        const ucp_request_param_t params{
            .op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
            .flags = method_ == Method::kEager ? UCP_AM_SEND_FLAG_EAGER : UCP_AM_SEND_FLAG_RNDV};
        // The header must outlive the send.
        const size_t& header = offsets_[at / kEagerBytes] = at;
        track(ucp_am_send_nbx(endpoint_, 0, &header, sizeof header, memory_.data() + at, step, &params));
      }
      pollfd done{other_.get(), POLLIN, 0};
      progress_until([&] { return requests_.empty() && poll(&done, 1, 0) != 0; });
    }
    return 0;
  }

  // The reader's part: answers each order with its seconds.
  int read(const Buffer& from, const Fd& orders) {
    for (Order order{}; receive_value(orders, order);) {
      const double seconds = seconds_of([&] {
        send_packet(other_, &order, sizeof order);
        missing_ = method_ == Method::kGet ? 0 : order.bytes;
        for (size_t at = order.offset; method_ == Method::kGet && at < order.offset + order.bytes; at += kLargeBytes) {
          const ucp_request_param_t params{};
          track(ucp_get_nbx(endpoint_, memory_.data() + at, kLargeBytes, reinterpret_cast<uintptr_t>(from.data() + at),
                            key_, &params));
        }
        progress_until([&] { return missing_ == 0 && requests_.empty(); });
      });
      while (ucp_worker_progress(worker_) != 0) {
      }
      send_packet(other_, ".", 1);
      send_packet(orders, &seconds, sizeof seconds);
    }
    return 0;
  }

 private:
  std::string trade(const void* data, size_t size) {
    send_packet(other_, data, size);
    std::string theirs = receive_packet(other_);
    if (theirs.empty()) throw Error(KVS_PEER_FAILED, "the other end did not start");
    return theirs;
  }

  void connect() {
    ucp_address_t* address = nullptr;
    size_t size = 0;
    check_ucx(ucp_worker_get_address(worker_, &address, &size));
    const std::string theirs = trade(address, size);
    const ucp_ep_params_t params{.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                                 .address = reinterpret_cast<const ucp_address_t*>(theirs.data())};
    check_ucx(ucp_ep_create(worker_, &params, &endpoint_));
  }

  void share_memory(ucp_context_h context) {
    const ucp_mem_map_params_t params{.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                      .address = memory_.data(),
                                      .length = memory_.size()};
    ucp_mem_h registration = nullptr;
    check_ucx(ucp_mem_map(context, &params, &registration));
    if (method_ != Method::kGet) return;
    void* packed = nullptr;
    size_t size = 0;
    check_ucx(ucp_rkey_pack(context, registration, &packed, &size));
    check_ucx(ucp_ep_rkey_unpack(endpoint_, trade(packed, size).data(), &key_));
  }

  static ucs_status_t land(void* self, const void* header, size_t /*header_size*/, void* data, size_t size,
                           const ucp_am_recv_param_t* about) {
    auto& end = *static_cast<UcxEnd*>(self);
    size_t offset = 0;
    std::memcpy(&offset, header, sizeof offset);
    end.missing_ -= size;
    if ((about->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) == 0) {
      std::memcpy(end.memory_.data() + offset, data, size);
      return UCS_OK;
    }
    const ucp_request_param_t params{};
    end.track(ucp_am_recv_data_nbx(end.worker_, data, end.memory_.data() + offset, size, &params));
    return UCS_INPROGRESS;
  }

  void track(ucs_status_ptr_t request) {
    if (request != nullptr) requests_.push_back(request);
  }

  template <class Condition>
  void progress_until(const Condition& is_done) {
    while (!is_done()) {
      // On one CPU, the other end can only move when this one lets it.
      if (ucp_worker_progress(worker_) == 0) sched_yield();
      for (; !requests_.empty(); requests_.pop_front()) {
        void* request = requests_.front();
        const ucs_status_t status =
            UCS_PTR_IS_ERR(request) ? UCS_PTR_STATUS(request) : ucp_request_check_status(request);
        if (status == UCS_INPROGRESS) break;
        check_ucx(status);
        ucp_request_free(request);
      }
    }
  }

  Method method_;
  const Buffer& memory_;
  const Fd& other_;
  ucp_worker_h worker_ = nullptr;
  ucp_ep_h endpoint_ = nullptr;
  ucp_rkey_h key_ = nullptr;
  std::deque<void*> requests_;
  std::vector<size_t> offsets_ = std::vector<size_t>(memory_.size() / kEagerBytes);
  size_t missing_ = 0;  // Bytes that no message has announced yet.
};

}  // namespace

RawUcx::RawUcx(const UcxSettings& settings, const Buffer& from, const Buffer& to)
    : name_(settings.name), from_(from), to_(to), orders_(packet_pair()) {
  const std::array<Fd, 2> between = packet_pair();
  owner_ = std::make_unique<rig::Process>([&] { return UcxEnd(settings, from, between[1]).serve(); });
  reader_ = std::make_unique<rig::Process>([&] { return UcxEnd(settings, to, between[0]).read(from, orders_[1]); });
  orders_[1] = Fd();
}

double RawUcx::time(size_t offset, size_t bytes) {
  for (size_t at = offset; at < offset + bytes; at += kEagerBytes)
    to_.data()[at] = static_cast<char>(~from_.data()[at]);
  const Order order{offset, bytes};
  send_packet(orders_[0], &order, sizeof order);
  double seconds = 0;
  if (!receive_value(orders_[0], seconds)) {
    throw Error(KVS_PEER_FAILED, "raw UCX ({}) failed: {}{}", name_, reader_->err(), owner_->err());
  }
  if (std::memcmp(from_.data() + offset, to_.data() + offset, bytes) != 0) {
    throw Error(KVS_CORRUPT, "raw UCX ({}) moved wrong bytes", name_);
  }
  return seconds;
}

std::unique_ptr<RawUcx> RawUcx::best(const Buffer& from, const Buffer& to, size_t round_bytes) {
  std::vector<std::unique_ptr<RawUcx>> all;
  for (const UcxSettings& settings : kUcxCandidates) all.push_back(std::make_unique<RawUcx>(settings, from, to));
  std::vector<std::vector<double>> seconds(all.size());
  for (size_t trial = 0; trial < kTrialRounds * all.size(); ++trial) {
    const size_t which = trial % all.size();
    seconds[which].push_back(all[which]->time(trial * round_bytes % from.size(), round_bytes));
  }
  const auto fastest = std::ranges::min_element(seconds, {}, [](const auto& taken) { return quantile(taken, 0.5); });
  return std::move(all[fastest - seconds.begin()]);
}

}  // namespace kvside::bench
