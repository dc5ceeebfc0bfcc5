#include "sidecar/loop/log.h"

#include <fmt/chrono.h>
#include <poll.h>
#include <ucs/debug/log_def.h>

#include <boost/mpl/integral_c.hpp>

// Boost.Log 1.74 makes an integral_c of an enum, whose `prior` is then out of range. Newer Clangs refuse that.
template <class Enum, Enum kValue>
requires std::is_enum_v<Enum>
struct mpl_::integral_c<Enum, kValue> : std::integral_constant<Enum, kValue> {
  using tag = integral_c_tag;
  using type = integral_c;
};

#include <boost/algorithm/string/predicate.hpp>
#include <boost/log/expressions/message.hpp>
#include <boost/log/trivial.hpp>
#include <boost/log/utility/setup/console.hpp>
#include <iostream>
#include <mutex>
#include <nlohmann/json.hpp>

#include "base/bytes.h"

namespace kvside {
namespace {

namespace logging = boost::log;
using logging::trivial::severity;

constexpr unsigned kLinesOfAKindMax = 100, kTallyLinesMax = 10;
constexpr std::chrono::seconds kRationPeriod{60};
// A pipe that has any room takes PIPE_BUF bytes without waiting. JSON can double a message.
constexpr size_t kMessageBytesMost = PIPE_BUF / 2 - 128;

bool logs_json = false;
std::mutex log_mutex;
std::map<const void*, Ration> rations;

void format_line(const logging::record_view& record, logging::formatting_ostream& line) {
  const auto now = std::chrono::system_clock::now();
  const std::string time = fmt::format("{:%FT%T}.{:03}Z", fmt::gmtime(std::chrono::system_clock::to_time_t(now)),
                                       now.time_since_epoch() / std::chrono::milliseconds(1) % 1000);
  const char* level = logging::trivial::to_string(*record[severity]);
  const std::string& message = *record[logging::expressions::smessage];
  if (logs_json) {
    line << nlohmann::ordered_json{{"time", time}, {"level", level}, {"message", message}}.dump(
        -1, ' ', false, nlohmann::json::error_handler_t::replace);
  } else {
    line << time << ' ' << level << ' ' << message;
  }
}

// Whoever reads standard error may have stalled, and nothing may wait for that.
bool has_room_for_a_line() {
  pollfd out{.fd = STDERR_FILENO, .events = POLLOUT};
  return poll(&out, 1, 0) != 0;
}

// UCX keeps its own way with a fatal error, and with what only UCX_LOG_LEVEL turns on.
ucs_log_func_rc_t log_for_ucx(const char* /*file*/, unsigned /*line*/, const char* /*function*/, ucs_log_level_t level,
                              const ucs_log_component_config_t* /*component*/, const char* format, va_list arguments) {
  if (level != UCS_LOG_LEVEL_ERROR && level != UCS_LOG_LEVEL_WARN) return UCS_LOG_FUNC_RC_CONTINUE;
  std::array<char, 1024> text{};
  (void)std::vsnprintf(text.data(), text.size(), format, arguments);
  // UCX says this of each request of a jammed worker that the sidecar replaces, which can be a thousand.
  const bool is_expected = std::string_view(format).find("was not returned to mpool") != std::string_view::npos;
  log(is_expected ? Level::kDebug : Level::kWarning, "UCX: {}", plain(text.data()));
  return UCS_LOG_FUNC_RC_STOP;
}

}  // namespace

Level parse_level(std::string_view text) {
  const auto* found =
      std::ranges::find_if(kLevelNames, [&](std::string_view name) { return boost::iequals(name, text); });
  if (found == kLevelNames.end()) {
    throw Error(KVS_INVALID, "{:?} is not a log level; write debug, info, warning or error", text.substr(0, 64));
  }
  return static_cast<Level>(found - kLevelNames.begin());
}

void start_log(bool as_json) {
  logs_json = as_json;
  logging::add_console_log(std::clog, logging::keywords::auto_flush = true)->set_formatter(&format_line);
  // UCX also warns as it is unloaded, when the log has gone.
  ucs_log_push_handler(log_for_ucx);
  (void)std::atexit(ucs_log_pop_handler);
}

void write_log(Level level, const void* kind, std::string line) {
  const std::scoped_lock lock(log_mutex);
  const unsigned left = rations[kind].take(kLinesOfAKindMax);
  if (left == 0 || !has_room_for_a_line()) return (void)++log_lines_dropped;
  if (line.size() > kMessageBytesMost) line.erase(kMessageBytesMost).append("...");
  if (left == 1) line += " (for up to a minute, more like this are dropped)";
  const auto boost_level =
      static_cast<logging::trivial::severity_level>(logging::trivial::debug + static_cast<int>(level));
  BOOST_LOG_SEV(logging::trivial::logger::get(), boost_level) << line;
}

void log_failure(const std::string& cause) {
  if (logs_json) return log(Level::kError, "{}", cause);
  if (has_room_for_a_line()) (void)std::fprintf(stderr, "kvsided: %s\n", cause.c_str());
}

unsigned Ration::take(unsigned most) {
  if (const Time now = Clock::now(); now >= period_end_) {
    period_end_ = now + kRationPeriod;
    left_ = most;
  }
  return left_ != 0 ? left_-- : 0;
}

void Tally::note(const std::string& warning, uint64_t times) {
  count_ += times;
  const unsigned left = ration_.take(kTallyLinesMax);
  if (left == 0) return (void)++log_lines_dropped;
  log(Level::kWarning, "{} ({} so far{})", warning, count_,
      left == 1 ? "; for up to a minute, only kvctl stats counts more" : "");
}

}  // namespace kvside
