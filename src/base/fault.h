// Points at which a test can delay, fail or kill the sidecar. The product links no_faults.cpp, where they do nothing.
#pragma once

#include <algorithm>
#include <array>
#include <string_view>

namespace kvside {

inline constexpr auto kFaultPoints = std::to_array<std::string_view>({
    "start.filled",     "start.created",     "start.adopted",    "start.indexed",                       //
    "table.grow",       "namespace.filled",  "namespace.layout", "namespace.retired",                   //
    "reserve.filled",   "reserve.published", "evict.unindexed",  "evict.freed",                         //
    "commit.filled",    "commit.published",  "commit.duplicate", "index.writing",                       //
    "hold.filled",      "hold.published",    "hold.entry",       "hold.unpublished",  "lease.protect",  //
    "request.received", "request.handled",   "session.filled",                                          //
    "peer.hello",       "peer.lock",         "link.hello",       "pull.reserved",     "pull.landed",    //
    "serve.asked",      "serve.fragment",    "read.fragment",                                           //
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
