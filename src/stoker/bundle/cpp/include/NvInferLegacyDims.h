// Shapes of a fixed rank.
#pragma once

#include "NvInferRuntimeBase.h"

#define STOKER_AXIS(name, axis)                      \
    stoker::Extent &name() { return this->d[axis]; } \
    stoker::Extent name() const { return this->d[axis]; }

namespace nvinfer1 {

class Dims2 : public Dims {
   public:
    Dims2() : Dims2(0, 0) {}
    Dims2(stoker::Extent first, stoker::Extent second) : Dims{2, {first, second}} {}
};

class Dims3 : public Dims2 {
   public:
    Dims3() : Dims3(0, 0, 0) {}
    Dims3(stoker::Extent first, stoker::Extent second, stoker::Extent third) : Dims2(first, second) {
        d[nbDims++] = third;
    }
};

class Dims4 : public Dims3 {
   public:
    Dims4() : Dims4(0, 0, 0, 0) {}
    Dims4(stoker::Extent first, stoker::Extent second, stoker::Extent third, stoker::Extent fourth)
        : Dims3(first, second, third) {
        d[nbDims++] = fourth;
    }
};

class DimsHW : public Dims2 {
   public:
    using Dims2::Dims2;
    STOKER_AXIS(h, 0)
    STOKER_AXIS(w, 1)
};

// Programs that have moved to a later release often define these two themselves.
#if NV_TENSORRT_MAJOR < 8
class DimsCHW : public Dims3 {
   public:
    using Dims3::Dims3;
    STOKER_AXIS(c, 0)
    STOKER_AXIS(h, 1)
    STOKER_AXIS(w, 2)
};

class DimsNCHW : public Dims4 {
   public:
    using Dims4::Dims4;
    STOKER_AXIS(n, 0)
    STOKER_AXIS(c, 1)
    STOKER_AXIS(h, 2)
    STOKER_AXIS(w, 3)
};
#endif

} // namespace nvinfer1

#undef STOKER_AXIS
