#include "sidecar/transfers/copier.h"

namespace kvside {
namespace {

void copy_ranges(std::span<char> arena, std::span<payload::Range> from, std::span<payload::Range> into) {
  while (!from.empty() && !into.empty()) {
    const uint64_t size = std::min(from.front().size, into.front().size);
    std::memcpy(arena.data() + into.front().offset, arena.data() + from.front().offset, size);
    for (std::span<payload::Range>* side : {&from, &into}) {
      side->front().offset += size;
      if ((side->front().size -= size) == 0) *side = side->subspan(1);
    }
  }
}

}  // namespace

void Copier::copy(uint64_t transfer, std::vector<payload::Range> from, std::vector<payload::Range> into) {
  background_.post([this, transfer, from = std::move(from), into = std::move(into)]() mutable {
    copy_ranges(arena_, from, into);
    return [this, transfer] {
      jobs_.deliver(transfer, [&](Job& job) {
        job.landed({.transfer = transfer, .state = payload::Landed::State::kDone}, Clock::now());
      });
    };
  });
}

}  // namespace kvside
