// kvctl doctor's checks. Each says what it saw and, unless all is well, what to do about it.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace kvctl {

struct Finding {
  enum class Verdict : uint8_t { kOk, kSkipped, kWarning, kProblem };

  Verdict verdict;
  std::string seen, remedy;
};

// The sidecar that runs, or one that is yet to start.
struct Patient {
  std::filesystem::path dir;
  uint64_t size = 0;          // 0 if nobody has said.
  uint64_t more_objects = 0;  // That its tables may yet have to grow for.
  bool is_running = false;
  bool wants_rdma = true;  // It may use it, or does.
  std::string devices;
  // Whose limits count: the sidecar's if this process can see it, and else our own.
  std::filesystem::path process = "/proc/self";
};

Finding check_kernel(const Patient& patient);
Finding check_permissions(const Patient& patient);
Finding check_shared_memory(const Patient& patient);
Finding check_memory_limit(const Patient& patient);
Finding check_huge_pages(const Patient& patient);
Finding check_rdma(const Patient& patient);
Finding check_locked_memory(const Patient& patient);

}  // namespace kvctl
