// The commands that set a namespace's terms, pins and retentions.
#include <kvside_sharing.h>

#include <charconv>

#include "base/error.h"
#include "base/size.h"
#include "kvctl/commands.h"
#include "kvctl/keys.h"

namespace kvctl {

// A 0 could as well mean "nothing at all", so only the word takes a limit away.
int run_quota(const Arguments& arguments) {
  const std::string& text = arguments.operands[0];
  const uint64_t bytes = kvside::parse_size(text).value_or(0);
  if ((bytes == 0 && text != "none") || bytes > KVS_QUOTA_BYTES_MAX) {
    throw kvside::Error(KVS_INVALID, "quota takes a size from 1 to 32TiB, such as 512MiB or 8GiB, or none, not '{}'",
                        text);
  }
  const Connection connection(arguments.endpoint);
  check(kvs_set_quota(connection.client(), connection.space(), bytes));
  confirm(arguments.style, {{"bytes_quota", bytes}},
          bytes != 0 ? "the quota is " + kvside::format_size(bytes) : "there is no quota");
  return kExitDone;
}

int run_ttl(const Arguments& arguments) {
  const std::string& text = arguments.operands[0];
  uint32_t seconds = 0;
  const char* const end = text.data() + text.size();
  if (text != "none" && (std::from_chars(text.data(), end, seconds).ptr != end || seconds == 0)) {
    throw kvside::Error(KVS_INVALID, "ttl takes whole seconds from 1 to {}, or none, not '{}'", UINT32_MAX, text);
  }
  const Connection connection(arguments.endpoint);
  check(kvs_set_ttl(connection.client(), connection.space(), seconds));
  confirm(arguments.style, {{"ttl_ms", uint64_t{seconds} * 1000}},
          seconds != 0 ? "objects expire " + count_of(seconds, "second") + " after their last use" : "nothing expires");
  return kExitDone;
}

int run_priority(const Arguments& arguments) {
  const std::string& priority = arguments.operands[0];
  const Connection connection(arguments.endpoint);
  check(kvs_set_priority(connection.client(), connection.space(), priority.c_str()));
  confirm(arguments.style, {{"priority", priority}}, "the priority is " + priority);
  return kExitDone;
}

int run_weight(const Arguments& arguments) {
  const std::string& text = arguments.operands[0];
  uint32_t percent = 0;
  const char* const end = text.data() + text.size();
  if (std::from_chars(text.data(), end, percent).ptr != end || percent == 0 || percent > KVS_WEIGHT_PERCENT_MAX) {
    throw kvside::Error(KVS_INVALID, "weight takes a whole percentage from 1 to {}, where 100 is the default, not '{}'",
                        KVS_WEIGHT_PERCENT_MAX, text);
  }
  const Connection connection(arguments.endpoint);
  check(kvs_set_weight(connection.client(), connection.space(), percent));
  confirm(arguments.style, {{"weight_percent", percent}}, fmt::format("the weight is {}%", percent));
  return kExitDone;
}

int run_pin(const Arguments& arguments) {
  const auto keys = parse_keys(arguments.operands);
  const Connection connection(arguments.endpoint);
  const ReadBack held(connection, as_bytes(keys));
  size_t pinned = 0;
  check(kvs_pin(connection.client(), connection.space(), as_bytes(keys).data(), keys.size(), &pinned));
  confirm(arguments.style, {{"pinned", pinned}}, "pinned " + count_of(pinned, "object"));
  if (pinned == keys.size()) return kExitDone;
  print_error(fmt::format("miss: this node holds only {} of {}", pinned, count_of(keys.size(), "key")));
  return kExitMiss;
}

int run_unpin(const Arguments& arguments) {
  const auto keys = parse_keys(arguments.operands);
  const Connection connection(arguments.endpoint);
  size_t unpinned = 0;
  check(kvs_unpin(connection.client(), connection.space(), as_bytes(keys).data(), keys.size(), &unpinned));
  confirm(arguments.style, {{"unpinned", unpinned}}, "unpinned " + count_of(unpinned, "object"));
  return kExitDone;
}

int run_retain(const Arguments& arguments) {
  const auto keys = parse_keys({arguments.operands.begin() + 1, arguments.operands.end()});
  const Connection connection(arguments.endpoint);
  size_t retained = 0;
  check(kvs_retain(connection.client(), connection.space(), arguments.operands[0].c_str(), as_bytes(keys).data(),
                   keys.size(), arguments.seconds, &retained));
  confirm(arguments.style, {{"keys", keys.size()}, {"retained", retained}},
          fmt::format("retained {} for {}; the arena has {} of them now", count_of(keys.size(), "key"),
                      count_of(arguments.seconds, "second"), retained));
  return kExitDone;
}

int run_release(const Arguments& arguments) {
  const auto keys = parse_keys({arguments.operands.begin() + 1, arguments.operands.end()});
  const Connection connection(arguments.endpoint);
  const bool removes = arguments.command == "invalidate";
  size_t count = 0;
  check((removes ? kvs_invalidate : kvs_release)(connection.client(), connection.space(), arguments.operands[0].c_str(),
                                                 as_bytes(keys).data(), keys.size(), &count));
  confirm(arguments.style, {{removes ? "removed" : "released", count}},
          removes ? "removed " + count_of(count, "object") : "released " + count_of(count, "retained key"));
  return kExitDone;
}

}  // namespace kvctl
