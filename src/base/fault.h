// Points at which a test can delay, fail or kill the sidecar. The product links no_faults.cpp, where they do nothing.
#pragma once

#include <algorithm>
#include <array>
#include <string_view>

namespace kvside {

inline constexpr auto kFaultPoints = std::to_array<std::string_view>({
    // clang-format off
    "start.filled", "start.created", "start.adopted", "start.rebuilding", "start.indexed",
    "move.copied", "shrink.recorded",
    "table.grow", "table.grown", "index.writing", "index.erasing",
    "namespace.filled", "namespace.layout", "namespace.retired", "tenant.filled",
    "reserve.filled", "reserve.published", "commit.filled", "commit.published", "commit.duplicate",
    "evict.unindexed", "evict.freed", "remove.unindexed",
    "hold.filled", "hold.published", "hold.entry", "hold.unpublished", "lease.protect",
    "request.received", "request.slice", "request.handled", "session.filled", "session.closed",
    "peer.hello", "peer.lock", "peer.open", "peer.unlock", "link.hello",
    "pull.asked", "pull.reserved", "pull.landed", "pull.committed", "transfer.landed",
    "serve.asked", "serve.fragment", "read.fragment", "card.register",
    "ticket.noted", "order.flushed", "order.logged", "verify.slice",
    // clang-format on
});

struct FaultPoint {
  // A name that is not in the list does not compile.
  consteval FaultPoint(const char* name)  // NOLINT(google-explicit-constructor)
      : index(std::ranges::find(kFaultPoints, std::string_view(name)) - kFaultPoints.begin()) {
    (void)kFaultPoints.at(index);
  }
  size_t index;
};

// Returns whether the step should fail. A step that has no way to fail ignores that.
bool fault(FaultPoint point);

}  // namespace kvside
