// What Python and C++ share. Tensors cross through torch.ops instead (ops/).
#include <pybind11/pybind11.h>

#include "common/enums.h"

PYBIND11_MODULE(_C, module) {
  module.attr("with_cuda") = static_cast<bool>(WITH_CUDA);
  module.attr("compiler") = __VERSION__;
  pybind11::enum_<thundernna::Loss>(module, "Loss")
      .value("ce", thundernna::Loss::ce)
      .value("margin", thundernna::Loss::margin)
      .value("dlr", thundernna::Loss::dlr)
      .value("probability_margin", thundernna::Loss::probability_margin)
      .value("logit", thundernna::Loss::logit);
  pybind11::enum_<thundernna::Norm>(module, "Norm")
      .value("linf", thundernna::Norm::linf)
      .value("l2", thundernna::Norm::l2)
      .value("l1", thundernna::Norm::l1);
}
