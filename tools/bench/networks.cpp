// The rows that pull between two network namespaces.
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <sys/ioctl.h>

#include <deque>
#include <thread>

#include "bench/floors.h"

namespace kvside::bench {
namespace {

constexpr const char* kLinkRate = "2gbit";
constexpr Millis kDelay{5};

// A reader on 10.9.N.1 and an owner on 10.9.N.2, of which the owner has one chain.
class HostPair {
 public:
  HostPair(const rig::Host& near, const rig::Host& far, const std::string& devices, int port, const Buffer& source,
           size_t object_bytes)
      : source_(source),
        object_bytes_(object_bytes),
        far_(flags(2, devices, port), rig::Sidecar::Start::kNow, far.command(rig::program("kvsided"))),
        near_(flags(1, devices, port), rig::Sidecar::Start::kNow, near.command(rig::program("kvsided"))) {
    chain_.put(rig::Client(far_.dir()), source.data(), object_bytes);
  }

  std::vector<double> round() {
    rig::check(kvs_flush(reader_.get(), reader_.space(), nullptr));
    std::optional<rig::Lease> lease;
    const double seconds = seconds_of([&] { lease.emplace(chain_.lock(reader_)); });
    for (size_t index = 0; index < chain_.keys().size(); ++index) {
      if (lease->bytes(index) != std::string_view(source_.data() + index * object_bytes_, object_bytes_))
        throw Error(KVS_CORRUPT, "an object came back with wrong bytes");
    }
    return {static_cast<double>(source_.size()) / seconds / 1e9};
  }

 private:
  [[nodiscard]] rig::Words flags(int own, const std::string& devices, int port) const {
    return {"--size",      std::to_string(source_.size()),
            "--listen",    fmt::format("10.9.0.{}:{}", own, port),
            "--peer",      fmt::format("10.9.0.2:{}", port),
            "--devices",   devices,
            "--transport", "tcp",
            "--insecure"};
  }

  const Buffer& source_;
  size_t object_bytes_;
  Chain chain_{1, source_.size() / object_bytes_};
  rig::Sidecar far_, near_;
  rig::Client reader_{near_.dir()};
};

// A cable that holds each packet back, since not every kernel has netem.
class SlowCable {
 public:
  SlowCable(const rig::Host& near, const rig::Host& far) : ends_{plug(near, 1), plug(far, 2)} {}
  SlowCable(const SlowCable&) = delete;
  SlowCable& operator=(const SlowCable&) = delete;
  ~SlowCable() { stop_.raise(); }

 private:
  static constexpr size_t kPacketBytes = 65000;
  struct Packet {
    Time due;
    size_t to;
    std::string bytes;
  };

  static Fd plug(const rig::Host& host, int own) {
    Fd end = host.open([] { return open("/dev/net/tun", O_RDWR | O_CLOEXEC | O_NONBLOCK); });
    ifreq request{.ifr_ifrn = {"e0"}};
    request.ifr_flags = IFF_TUN | IFF_NO_PI;
    if (ioctl(end.get(), TUNSETIFF, &request) != 0) throw_errno("cannot make a TUN interface");
    host.shell(
        fmt::format("ip link set e0 mtu {} txqueuelen 10000 up; ip addr add 10.9.0.{}/24 dev e0", kPacketBytes, own));
    return end;
  }

  void carry() {
    std::deque<Packet> packets;
    std::string buffer(kPacketBytes, '\0');
    std::array<pollfd, 3> fds{{{ends_[0].get(), POLLIN}, {ends_[1].get(), POLLIN}, {stop_.fd(), POLLIN}}};
    while (fds[2].revents == 0) {
      const timespec wait{.tv_nsec =
                              packets.empty() ? 0 : std::max<int64_t>(0, (packets.front().due - Clock::now()).count())};
      ppoll(fds.data(), fds.size(), packets.empty() ? nullptr : &wait, nullptr);
      for (size_t from = 0; from < ends_.size(); ++from) {
        const ssize_t size = read(ends_.at(from).get(), buffer.data(), buffer.size());
        if (size > 0) packets.push_back({Clock::now() + kDelay, 1 - from, buffer.substr(0, size)});
      }
      for (; !packets.empty() && packets.front().due <= Clock::now(); packets.pop_front()) {
        const Packet& packet = packets.front();
        if (write(ends_.at(packet.to).get(), packet.bytes.data(), packet.bytes.size()) < 0) return;
      }
    }
  }

  std::array<Fd, 2> ends_;
  Signal stop_;
  std::jthread thread_{[this] { carry(); }};
};

}  // namespace

Figures measure_links() {
  const rig::Host near, far;
  for (int link = 0; link < 4; ++link) {
    const std::string name = fmt::format("e{}", link);
    near.wire(name, far, name);
    near.shell(fmt::format("ip addr add 10.9.{}.1/24 dev {}", link, name));
    far.shell(
        fmt::format("ip addr add 10.9.{0}.2/24 dev {1}; tc qdisc add dev {1} root tbf rate {2} burst 256k latency 50ms",
                    link, name, kLinkRate));
  }
  const Buffer source(kBatchBytes);
  source.fill();
  HostPair ours(near, far, "e0,e1,e2,e3", 7070, source, kLargeBytes), floor(near, far, "e0", 7071, source, kLargeBytes);
  return alternate(
      {{.name = "links", .unit = "GB/s", .floor_is = "the same pull over one of the four"}},
      [&] { return ours.round(); }, [&] { return floor.round(); });
}

Figures measure_delay() {
  constexpr uint32_t kOwnersAddress = 0x0a090002;
  const rig::Host near, far;
  const SlowCable cable(near, far);
  const Buffer source(256 * kMiB), target(source.size());
  source.fill();
  HostPair ours(near, far, "e0", 7070, source, 32 * kKiB);
  BareStream bare(source, target, false, {&far, &near, kOwnersAddress});
  return alternate(
      {{.name = "delay", .unit = "GB/s", .floor_is = "a bare sendfile stream on that link"}},
      [&] { return ours.round(); },
      [&] { return std::vector{static_cast<double>(source.size()) / bare.move(0, source.size()).seconds / 1e9}; });
}

}  // namespace kvside::bench
