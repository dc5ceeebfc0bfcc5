#pragma once

#include <fmt/core.h>
#include <kvside.h>

#include <cerrno>
#include <stdexcept>
#include <system_error>
#include <utility>

namespace kvside {

// A refusal. It travels to the edge of the request or call, where it becomes a status and one line of text.
// Misses and a full arena are common, so they are plain values instead.
class Error : public std::runtime_error {
 public:
  template <class... Args>
  Error(kvs_status status, fmt::format_string<Args...> format, Args&&... args)
      : std::runtime_error(fmt::format(format, std::forward<Args>(args)...)), status_(status) {}

  [[nodiscard]] kvs_status status() const { return status_; }

 private:
  kvs_status status_;
};

// Throws KVS_SYSTEM, with errno's text after the message.
template <class... Args>
[[noreturn]] void throw_errno(fmt::format_string<Args...> format, Args&&... args) {
  const int cause = errno;
  throw Error(KVS_SYSTEM, "{}: {}", fmt::format(format, std::forward<Args>(args)...),
              std::generic_category().message(cause));
}

}  // namespace kvside
