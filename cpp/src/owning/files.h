// Reads and replaces files. Failures are CheckpointErrors.
#pragma once

#include <functional>
#include <iosfwd>
#include <string>

namespace leanstep::owning {

void read_file(const std::string& path, const std::function<void(std::istream&)>& read);

// Writes a new file beside `path`, and renames it once it is on the disk. A failure leaves what was at `path`.
void replace_file(const std::string& path, const std::function<void(std::ostream&)>& write);

}  // namespace leanstep::owning
