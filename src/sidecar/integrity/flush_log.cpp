#include "sidecar/integrity/flush_log.h"

#include <fmt/format.h>

#include <boost/algorithm/hex.hpp>
#include <sstream>

namespace kvside {
namespace {

auto oldest_of(const decltype(FlushLog::orders)& orders) {
  return std::ranges::min_element(orders, {}, [](const auto& entry) { return entry.second.issued_unix_ms(); });
}

}  // namespace

FlushLog FlushLog::read(const std::filesystem::path& dir, bool wipe) {
  std::istringstream lines(kFile.read(dir, wipe));
  std::string word, space, order;
  FlushLog found;
  using boost::algorithm::unhex;
  while (lines >> word) {
    if (word == "disk" && lines >> space) found.disks.push_back(unhex(space));
    if (word == "order" && lines >> space >> order) found.orders.emplace(unhex(space), Order(unhex(order)));
  }
  return found;
}

std::string FlushLog::encode() const {
  using boost::algorithm::hex_lower;
  std::string text;
  for (const std::string& disk : disks) text += fmt::format("disk {}\n", hex_lower(disk));
  for (const auto& [space, order] : orders) {
    text += fmt::format("order {} {}\n", hex_lower(space), hex_lower(std::string(order.packed())));
  }
  return text;
}

uint64_t FlushLog::issued_ms(std::string_view space) const {
  const auto found = orders.find(space);
  return found != orders.end() ? found->second.issued_unix_ms() : 0;
}

bool FlushLog::is_news(std::string_view space, const Order& order) const {
  if (order.issued_unix_ms() <= issued_ms(space)) return false;
  return orders.size() < kOrdersMax || orders.contains(space) ||
         order.issued_unix_ms() > oldest_of(orders)->second.issued_unix_ms();
}

void FlushLog::add(std::string_view space, const Order& order) {
  orders.insert_or_assign(std::string(space), order);
  if (orders.size() > kOrdersMax) orders.erase(oldest_of(orders));
}

}  // namespace kvside
