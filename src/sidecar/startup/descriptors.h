#pragma once

namespace kvside {

// Raises the limit on open files as far as it goes, and from then on turns callers away before they reach it. Call
// before any thread starts.
void budget_descriptors();

}  // namespace kvside
