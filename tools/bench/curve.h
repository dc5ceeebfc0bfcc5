// Hit ratio against capacity for a trace, so that an operator can size an arena.
#pragma once

#include <string>

namespace kvside::bench {

// Prints a table or JSON, and writes an SVG plot unless plot_path is empty. A trace_path of "-" is standard input.
// Throws kvside::Error (KVS_INVALID) for a trace that it cannot read or a plot that it cannot write.
void run_curve(const std::string& trace_path, bool json, const std::string& plot_path);

}  // namespace kvside::bench
