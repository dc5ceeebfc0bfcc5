#include "sidecar/log.h"

#include <fmt/chrono.h>

#include <boost/log/core.hpp>
#include <boost/log/expressions/message.hpp>
#include <boost/log/trivial.hpp>
#include <boost/log/utility/setup/console.hpp>
#include <iostream>

namespace kvside {
namespace {

namespace logging = boost::log;
using logging::trivial::severity;

logging::trivial::severity_level severity_of(Level level) {
  return static_cast<logging::trivial::severity_level>(logging::trivial::debug + static_cast<int>(level));
}

}  // namespace

void start_log(Level least) {
  const auto sink = logging::add_console_log(std::clog, logging::keywords::auto_flush = true);
  sink->set_formatter([](const logging::record_view& record, logging::formatting_ostream& line) {
    const auto now = std::chrono::system_clock::now();
    line << fmt::format("{:%FT%T}.{:03}Z ", fmt::gmtime(std::chrono::system_clock::to_time_t(now)),
                        now.time_since_epoch() / std::chrono::milliseconds(1) % 1000)
         << record[severity] << ' ' << record[logging::expressions::smessage];
  });
  logging::core::get()->set_filter(
      [least](const logging::attribute_value_set& values) { return *values[severity] >= severity_of(least); });
}

void write_log(Level level, const std::string& line) {
  BOOST_LOG_SEV(logging::trivial::logger::get(), severity_of(level)) << line;
}

}  // namespace kvside
