// Runs a script from tests/python/test_cpp_parity.py through the owning optimizer.
// Usage: leanstep_replay FOLDER. It reads FOLDER/script and FOLDER/input, and writes FOLDER/weights and FOLDER/state.
#include <leanstep/leanstep.h>

#include <deque>
#include <fstream>
#include <iostream>

namespace {

using namespace leanstep;  // NOLINT(google-build-using-namespace)

struct Replay {
  template <class T>
  T next() {
    T value{};
    if (!(script >> value)) throw Error("the script is cut short");
    return value;
  }

  Dims dims() {
    Dims values;
    for (auto left = next<int>(); left > 0; --left) values.push_back(next<std::int64_t>());
    return values;
  }

  // Its memory comes from the input.
  Tensor tensor() {
    const auto name = next<std::string>();
    const DType dtype = name == "float32" ? DType::kFloat32 : name == "float16" ? DType::kFloat16 : DType::kBFloat16;
    Tensor view{nullptr, dtype, dims(), Device::cpu(), dims()};
    std::vector<char>& bytes = memory.emplace_back(view.shape.product() * size_of(dtype));
    if (!input.read(bytes.data(), static_cast<std::streamsize>(bytes.size()))) throw Error("the input is cut short");
    view.data = bytes.data();
    return view;
  }

  // Starts a group from its rule, options and storage.
  Group group() {
    const auto rule = next<std::string>();
    std::vector<Scalar> values(option_names(rule).size());
    for (Scalar& value : values) value = std::stod(next<std::string>());  // which reads "inf"
    return {{}, make_options(rule, values), {next<int>(), next<std::int64_t>(), next<int>()}};
  }

  void run(const std::string& folder) {
    script.open(folder + "/script");
    input.open(folder + "/input", std::ios::binary);
    Settings settings;
    settings.max_grad_norm = std::stod(next<std::string>());
    settings.nonfinite = static_cast<NonFinite>(next<int>());
    settings.seed = static_cast<std::uint64_t>(next<std::int64_t>());
    std::vector<Group> groups(next<std::size_t>());
    for (Group& each : groups) {
      each = group();
      for (auto left = next<int>(); left > 0; --left) each.parameters.push_back({tensor()});
    }
    Optimizer optimizer(groups, settings);

    for (auto steps = next<int>(); steps > 0; --steps) {
      for (std::size_t i = 0; i < groups.size(); ++i) {
        const Group now = group();
        optimizer.set_options(i, now.options);
        optimizer.set_storage(i, now.storage);
      }
      for (std::size_t i = 0; i < optimizer.parameter_count(); ++i) {
        optimizer.set_grad(i, next<bool>() ? std::optional(tensor()) : std::nullopt);
      }
      optimizer.step({nullptr, 1});
    }

    optimizer.save(folder + "/state");
    std::ofstream out(folder + "/weights", std::ios::binary);
    for (std::size_t i = 0; i < optimizer.parameter_count(); ++i) {
      out.write(memory[i].data(), static_cast<std::streamsize>(memory[i].size()));
    }
  }

  std::ifstream script, input;
  std::deque<std::vector<char>> memory;  // the weights come first
};

}  // namespace

int main(int argc, char** argv) {
  try {
    if (argc != 2) throw Error("usage: leanstep_replay FOLDER");
    Replay().run(argv[1]);
    return 0;
  } catch (const Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
