// Hit ratio against capacity for a trace, so that an operator can size an arena.
#pragma once

#include <string>

namespace kvside::bench {

struct CurveOptions {
  std::string trace;  // "-" is standard input.
  std::string plot;   // Where to write an SVG plot, if anywhere.
  std::string route = "turn";
  size_t nodes = 1;
};

// Prints a table or JSON.
// Throws kvside::Error (KVS_INVALID) for a trace that it cannot read or a plot that it cannot write.
void run_curve(const CurveOptions& options, bool json);

}  // namespace kvside::bench
