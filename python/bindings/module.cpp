// leanstep._native: converts Python objects to the C++ interface's types. python/leanstep/_native.pyi describes it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <tuple>
#include <utility>

#include "leanstep/leanstep.h"
#include "torch_view.h"

namespace leanstep::python {
namespace {

using StorageTuple = std::tuple<int, std::int64_t, int>;
using ShardPair = std::optional<std::pair<std::int64_t, std::int64_t>>;

const TorchViews& views() {
  static const TorchViews instance(nb::module_::import_("torch").attr("Tensor"));
  return instance;
}

Tensor view(nb::handle tensor) { return views()(tensor); }

std::optional<Tensor> optional_view(nb::handle tensor) {
  return tensor.is_none() ? std::nullopt : std::optional(view(tensor));
}

Scalar to_scalar(nb::handle value) {
  return views().is_tensor(value) ? Scalar(view(value)) : Scalar(nb::cast<double>(value));
}

Options to_options(const std::string& rule, const nb::list& values) {
  std::vector<Scalar> scalars;
  for (const nb::handle value : values) scalars.push_back(to_scalar(value));
  return make_options(rule, scalars);
}

Storage to_storage(const StorageTuple& storage) {
  return {std::get<0>(storage), std::get<1>(storage), std::get<2>(storage)};
}

std::optional<Shard> to_shard(const ShardPair& shard) {
  return shard ? std::optional(Shard{shard->first, shard->second}) : std::nullopt;
}

std::vector<std::int64_t> to_list(const Dims& dims) { return {dims.begin(), dims.end()}; }

template <class T = void>
T* to_pointer(std::uintptr_t address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

// (name, weight, grad, state, key, health address, shard)
Parameter to_parameter(const nb::tuple& fields) {
  Parameter parameter;
  parameter.name = nb::cast<std::string>(fields[0]);
  try {
    parameter.weight = view(fields[1]);
    parameter.grad = view(fields[2]);
    const auto state = nb::cast<nb::list>(fields[3]);
    parameter.state.reserve(state.size());
    for (const nb::handle tensor : state) parameter.state.push_back(view(tensor));
  } catch (const Error& error) {
    throw Unsupported(parameter.name + ": " + error.what());
  }
  parameter.key = static_cast<std::uint64_t>(nb::cast<std::int64_t>(fields[4]));
  parameter.health = to_pointer<Health>(nb::cast<std::uintptr_t>(fields[5]));
  parameter.shard = to_shard(nb::cast<ShardPair>(fields[6]));
  return parameter;
}

Workspace to_workspace(nb::handle tensor) {
  const Tensor bytes = view(tensor);
  return {bytes.data, static_cast<std::size_t>(bytes.shape.product()) * size_of(bytes.dtype)};
}

void bind_description(nb::module_& m) {
  m.def("version", version);
  m.def("cpu_instruction_set", cpu_instruction_set);
  m.def("cpu_instruction_sets", cpu_instruction_sets);
  m.def("cuda_architectures", cuda_architectures);
  m.def("require_cuda_device", [](int index) { require_device(Device::cuda(index)); });
  m.def("option_names", option_names);
  m.def("validate", [](const std::string& rule, const nb::list& values, const StorageTuple& storage) {
    validate(to_options(rule, values), to_storage(storage));
  });
  m.def(
      "describe_state",
      [](const std::string& rule, const nb::list& values, const StorageTuple& storage, nb::handle weight,
         const ShardPair& shard) {
        nb::list specs;
        for (const StateSpec& spec :
             describe_state(to_options(rule, values), to_storage(storage), view(weight), to_shard(shard))) {
          specs.append(nb::make_tuple(spec.name, name_of(spec.dtype), to_list(spec.shape), to_list(spec.strides),
                                      spec.fill, spec.by_row));
        }
        return specs;
      },
      nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
}

void bind_step(nb::module_& m) {
  nb::class_<Execution>(m, "Execution").def("__init__", [](Execution* self, std::uintptr_t stream, int threads) {
    new (self) Execution{to_pointer(stream), threads};
  });

  nb::class_<Control>(m, "Control")
      .def("__init__", [](Control* self, std::int64_t seed, nb::handle grad_scale, nb::handle found_inf,
                          double max_grad_norm, bool skip_step, std::uintptr_t summary, std::uintptr_t skipped) {
        new (self) Control{static_cast<std::uint64_t>(seed),
                           to_scalar(grad_scale),
                           to_scalar(found_inf),
                           max_grad_norm,
                           skip_step,
                           to_pointer<GradientSummary>(summary),
                           to_pointer<std::int64_t>(skipped)};
      });

  nb::class_<Step>(m, "Step")
      .def("__init__",
           [](Step* self, const std::string& rule, const nb::list& values, const StorageTuple& storage,
              const nb::list& parameters) {
             std::vector<Parameter> converted;
             converted.reserve(parameters.size());
             for (const nb::handle fields : parameters) converted.push_back(to_parameter(nb::cast<nb::tuple>(fields)));
             new (self) Step(to_options(rule, values), to_storage(storage), converted);
           })
      .def("workspace_bytes", &Step::workspace_bytes)
      .def("scan",
           [](const Step& self, const Control& control, nb::handle workspace, const Execution& execution) {
             const Workspace space = to_workspace(workspace);
             const nb::gil_scoped_release release;
             self.scan(control, space, execution);
           })
      .def(
          "run",
          [](const Step& self, Control control, nb::handle workspace, const Execution& execution, nb::handle exchange) {
            const Workspace space = to_workspace(workspace);
            if (!exchange.is_none()) {
              control.exchange = [&](const double* values, std::int64_t count) {
                const nb::gil_scoped_acquire acquire;
                exchange(values - static_cast<const double*>(space.data), count);
              };
            }
            const nb::gil_scoped_release release;
            self.run(control, space, execution);
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
}

void bind_formats(nb::module_& m) {
  nb::enum_<Format>(m, "Format")
      .value("square8", Format::kSquare8)
      .value("square16", Format::kSquare16)
      .value("ratio8", Format::kRatio8)
      .value("signed8", Format::kSigned8)
      .value("signed16", Format::kSigned16)
      .value("square4", Format::kSquare4)
      .value("ratio4", Format::kRatio4)
      .value("signed4", Format::kSigned4);
  m.def("code_dtype", [](Format format) { return name_of(code_dtype(format)); });
  m.def("code_shape", [](Format format, const std::vector<std::int64_t>& shape) {
    return to_list(code_shape(format, Dims(shape.data(), shape.size())));
  });
  m.def("header_shape", [](Format format, const std::vector<std::int64_t>& shape) {
    return to_list(header_shape(format, Dims(shape.data(), shape.size())));
  });
  m.def(
      "quantize",
      [](Format format, nb::handle values, nb::handle codes, nb::handle header, nb::handle second_moment,
         std::optional<std::int64_t> seed, std::int64_t step, const Execution& execution) {
        const auto noise = seed ? std::optional(Noise{static_cast<std::uint64_t>(*seed), 0, step}) : std::nullopt;
        quantize(view(values), {format, view(codes), view(header)}, optional_view(second_moment), noise, execution);
      },
      nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg(), nb::arg());
  m.def(
      "dequantize",
      [](Format format, nb::handle values, nb::handle codes, nb::handle header, nb::handle second_moment,
         const Execution& execution) {
        dequantize({format, view(codes), view(header)}, view(values), optional_view(second_moment), execution);
      },
      nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg());
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const InvalidArgument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const Unsupported& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  }
}

}  // namespace

NB_MODULE(_native, m) {
  // Importing torch first also makes its OpenMP runtime the one in use.
  views();
  nb::register_exception_translator(translate);
  bind_description(m);
  bind_step(m);
  bind_formats(m);
}

}  // namespace leanstep::python
