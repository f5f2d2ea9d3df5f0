// Values that cross from Python to the kernels as integers.
#pragma once

namespace thundernna {

enum class Norm { linf, l2, l1 };

enum class Loss { ce, margin, dlr, probability_margin, logit };

}  // namespace thundernna
