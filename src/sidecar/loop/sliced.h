#pragma once

#include <coroutine>
#include <exception>
#include <utility>

namespace kvside {

// The work of one request, as a coroutine that gives way with `co_await kNextSlice`. The first slice runs at the call,
// so a small request never waits. Caller::finish() runs the others.
//
// Other requests run between two slices. So the coroutine must take its Caller by value, and must look a hold up again
// after each co_await.
class [[nodiscard]] Sliced {
 public:
  // NOLINTBEGIN(readability-convert-member-functions-to-static): the compiler calls these on an object.
  struct promise_type {
    Sliced get_return_object() { return Sliced(std::coroutine_handle<promise_type>::from_promise(*this)); }
    std::suspend_never initial_suspend() { return {}; }
    std::suspend_always final_suspend() noexcept { return {}; }
    void return_void() {}
    void unhandled_exception() { failure = std::current_exception(); }

    std::exception_ptr failure;
  };
  // NOLINTEND(readability-convert-member-functions-to-static)

  Sliced(Sliced&& other) noexcept : handle_(std::exchange(other.handle_, {})) {}
  Sliced& operator=(Sliced&&) = delete;
  ~Sliced() {
    if (handle_) handle_.destroy();
  }

  // Throws what the coroutine has thrown.
  [[nodiscard]] bool has_ended() const {
    if (handle_.promise().failure) std::rethrow_exception(handle_.promise().failure);
    return handle_.done();
  }
  void run_slice() const { handle_.resume(); }

 private:
  explicit Sliced(std::coroutine_handle<promise_type> handle) : handle_(handle) {}

  std::coroutine_handle<promise_type> handle_;
};

// An await that takes no argument and always gives way.
struct NextSlice {
  // NOLINTBEGIN(readability-convert-member-functions-to-static)
  [[nodiscard]] bool await_ready() const { return false; }
  void await_suspend(std::coroutine_handle<> /*self*/) const {}
  void await_resume() const {}
  // NOLINTEND(readability-convert-member-functions-to-static)
};
constexpr NextSlice kNextSlice;

}  // namespace kvside
