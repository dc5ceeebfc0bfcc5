#pragma once

#include <list>
#include <set>

#include "ucx/worker.h"

namespace kvside::ucx {

// The most memory that the lists of ranges can take, for the asks of one channel that are not served yet.
constexpr size_t kRangeBytesPerChannelMax = size_t{256} << 20U;

// The owner's side of transfers. The tags on one channel take turns, a fragment each, so a large one delays no other.
class Serves {
 public:
  // `key` is empty without RDMA. Warnings are appended to.
  Serves(Messenger& messenger, std::span<const char> arena, Key key, bool demands_rdma,
         std::vector<std::string>& warnings);

  // From now on, only messages that show one of these secrets are answered. With no secret, all are.
  void admit(std::vector<std::string> secrets);
  void start(const Asked& ask, uint64_t tag, std::vector<Range> ranges);
  void refuse(uint64_t channel, uint64_t transfer);
  void stop(uint64_t tag);

  // Sends what the channels have room for, notes whose last byte has left, and returns whether there was any.
  bool pump();
  // Confirms what pump() noted, unless it has been stopped since.
  void confirm();

  // The engine passes `asked` and `strangers` on.
  std::vector<Asked> asked;
  size_t strangers = 0;

 private:
  struct Serve {
    uint64_t tag, transfer, size;
    bool wants_confirmation, is_one_sided;
    std::vector<Range> ranges;  // The ranges from `next` on are still to be sent.
    size_t next = 0;
    uint64_t position = 0;
    uint32_t checksum = 0;  // Covers the stream up to the position, if the reader wants a confirmation.
    std::shared_ptr<size_t> sends = std::make_shared<size_t>();  // The sends that still read the ranges.

    // The next bytes of the stream, as far as they lie in one piece.
    Range take(uint64_t most);
  };
  // A serve goes through these in order. `sending` has one for each tag. One that is read by RDMA is in `lent`
  // where another would be in `leaving`.
  struct Channel {
    std::list<Serve> queued, sending, leaving, lent, left;

    [[nodiscard]] size_t size() const {
      return queued.size() + sending.size() + leaving.size() + lent.size() + left.size();
    }
    [[nodiscard]] size_t unsent_ranges() const;
  };

  [[nodiscard]] bool is_secret(std::string_view shown) const;
  // A channel that is not let in will be closed.
  bool lets_in(uint64_t channel, std::string_view secret);
  void take_ask(const AskHeader& header, std::string_view data, uint64_t channel);
  void take_finished(uint64_t transfer, uint64_t channel);
  void take_turn(uint64_t id, Channel& channel);
  void send_fragment(uint64_t channel, Serve& serve);
  void send_places(uint64_t channel, Serve& serve);
  // Aligned, since some CPUs copy several times slower to an address that is a few bytes off the source's.
  struct alignas(64) Buffer : std::array<char, kFragmentBytes> {};
  std::shared_ptr<Buffer> spare_buffer();

  Messenger& messenger_;
  std::span<const char> arena_;
  Key key_;
  bool demands_rdma_;
  std::vector<std::string>& warnings_;
  std::vector<std::string> secrets_;
  std::map<uint64_t, std::string> admitted_;  // By channel, the secret that the channel showed first.
  std::set<uint64_t> turned_away_;            // Until they are closed.
  uint64_t last_warned_ = 0;
  std::map<uint64_t, Channel> channels_;
  // A send gives its buffer back when it ends, which can be after this object has gone.
  using Buffers = std::vector<std::unique_ptr<Buffer>>;
  std::shared_ptr<Buffers> spare_buffers_ = std::make_shared<Buffers>();
};

}  // namespace kvside::ucx
