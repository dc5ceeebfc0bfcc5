// kvctl events.
#include <kvside_events.h>

#include <array>
#include <iostream>

#include "base/bytes.h"
#include "kvctl/commands.h"
#include "kvctl/keys.h"

namespace kvctl {
namespace {

constexpr uint32_t kEventWaitMs = 1000;

Record describe_event(const kvs_event& event) {
  static constexpr std::array kKinds{"", "stored", "removed", "flushed", "reset", "synced", "on_disk"};
  static constexpr std::array kCauses{"", "request", "pull", "eviction", "expiry", "snapshot"};
  const auto show = [](kvs_bytes key) { return key.size != 0 ? show_key(kvside::as_view(key)) : ""; };
  return {{"event", std::string(kKinds.at(event.kind))},
          {"cause", std::string(kCauses.at(event.cause))},
          {"namespace", kvside::printable(kvside::as_view(event.space))},
          {"key", show(event.key)},
          {"parent", show(event.parent)},
          {"size", event.size}};
}

}  // namespace

int run_events(const Arguments& arguments) {
  const Connection connection(arguments.endpoint);
  kvs_namespace* const space = arguments.namespace_given ? connection.space() : nullptr;
  kvs_subscription* opened = nullptr;
  check(kvs_subscribe(
      connection.client(), &space, space != nullptr ? 1 : 0,
      (arguments.changes_only ? KVS_SUBSCRIBE_CHANGES_ONLY : 0) | (arguments.tiers ? KVS_SUBSCRIBE_TIERS : 0),
      &opened));
  const std::unique_ptr<kvs_subscription, void (*)(kvs_subscription*)> subscription(opened, kvs_unsubscribe);
  while (std::cout.flush()) {
    const kvs_event* events = nullptr;
    size_t count = 0;
    check(kvs_next_events(opened, kEventWaitMs, &events, &count));
    for (const kvs_event& event : std::span(events, count)) {
      if (arguments.style == Style::kJson) {
        print_record(Style::kJson, describe_event(event));
      } else {
        print_table(Style::kPlain, "events", 1, [&](size_t /*row*/) { return describe_event(event); });
      }
    }
  }
  return kExitDone;  // main() reports the failed output.
}

}  // namespace kvctl
