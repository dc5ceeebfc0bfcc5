#include "sidecar/integrity/flush_log.h"

#include <fcntl.h>

#include <fstream>
#include <sstream>

#include "base/checksum.h"
#include "sidecar/loop/log.h"

namespace kvside {
namespace {

constexpr const char* kFlushLogDraft = "flushes.new";
constexpr size_t kSealBytes = 9;

// The last line, after all that it covers.
std::string seal_of(std::string_view text) { return fmt::format("{:08x}\n", checksum(text.data(), text.size())); }

auto oldest_of(const decltype(FlushLog::orders)& orders) {
  return std::ranges::min_element(orders, {}, [](const auto& entry) { return entry.second.issued_unix_ms(); });
}

}  // namespace

FlushLog FlushLog::read(const std::filesystem::path& dir, bool wipe) {
  const std::ifstream file(dir / kName);
  if (!file) return {};
  std::stringstream lines;
  lines << file.rdbuf();
  const std::string text = lines.str();
  const std::string_view body(text.data(), text.size() - std::min(text.size(), kSealBytes));
  std::string word, space, order;
  uint32_t version = 0;
  if (text.substr(body.size()) != seal_of(body) || !(lines >> word >> version)) {
    log(Level::kWarning, "{:?} is damaged, so the cluster's flushes will be learned again from peers",
        (dir / kName).native());
    return {};
  }
  if (version != kVersion) {
    if (wipe) return {};
    throw Error(KVS_VERSION_MISMATCH, "{:?} has format version {}, and this kvsided knows {}; --wipe discards it",
                (dir / kName).native(), version, kVersion);
  }
  FlushLog found;
  using boost::algorithm::unhex;
  while (lines >> word) {
    if (word == "disk" && lines >> space) found.disk = unhex(space);
    if (word == "order" && lines >> space >> order) found.orders.emplace(unhex(space), Order(unhex(order)));
  }
  return found;
}

std::string FlushLog::encode() const {
  using boost::algorithm::hex_lower;
  std::string text = fmt::format("kvside-flushes {}\n", kVersion);
  if (!disk.empty()) text += fmt::format("disk {}\n", hex_lower(disk));
  for (const auto& [space, order] : orders) {
    text += fmt::format("order {} {}\n", hex_lower(space), hex_lower(std::string(order.packed())));
  }
  return text + seal_of(text);
}

void FlushLog::write(const std::filesystem::path& dir, std::string_view bytes, Sync sync) {
  const auto must = [&](bool has_worked) {
    if (!has_worked)
      throw std::system_error(errno != 0 ? errno : ENOSPC, std::generic_category(),
                              fmt::format("cannot write {:?}", (dir / kName).native()));
  };
  std::filesystem::remove(dir / kFlushLogDraft);
  errno = 0;
  const Fd file(open((dir / kFlushLogDraft).c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR));
  must(file && ::write(file.get(), bytes.data(), bytes.size()) == std::ssize(bytes));
  must(sync == Sync::kNo || fsync(file.get()) == 0);
  std::filesystem::rename(dir / kFlushLogDraft, dir / kName);
  must(sync == Sync::kNo || fsync(Fd(open(dir.c_str(), O_RDONLY | O_CLOEXEC)).get()) == 0);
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
