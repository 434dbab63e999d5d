//! The driver's functions that only unused parts of cust call. Windows' linkers want every name
//! defined before they drop dead code. The Linux link defines none, which proves them unreached.

use cust::sys::CUresult;

macro_rules! refuse {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> CUresult {
            CUresult::CUDA_ERROR_NOT_SUPPORTED
        }
    )*};
}

refuse! {
    cuArray3DCreate_v2 cuArray3DGetDescriptor_v2 cuArrayDestroy cuCtxCreate_v2 cuCtxDestroy_v2
    cuCtxGetApiVersion cuCtxGetCacheConfig cuCtxGetDevice cuCtxGetFlags cuCtxGetLimit
    cuCtxGetSharedMemConfig cuCtxGetStreamPriorityRange cuCtxSetCacheConfig cuCtxSetLimit
    cuCtxSetSharedMemConfig cuCtxSynchronize cuDestroyExternalMemory cuDevicePrimaryCtxReset_v2
    cuDevicePrimaryCtxSetFlags_v2 cuFuncSetCacheConfig cuFuncSetSharedMemConfig cuGetErrorString
    cuGraphDestroy cuImportExternalMemory cuLinkComplete cuLinkCreate_v2 cuLinkDestroy
    cuMemcpyHtoD_v2 cuModuleLoadData cuOccupancyAvailableDynamicSMemPerBlock
    cuOccupancyMaxActiveBlocksPerMultiprocessor cuOccupancyMaxPotentialBlockSize cuStreamGetFlags
    cuStreamGetPriority cuSurfObjectCreate cuSurfObjectDestroy cuSurfObjectGetResourceDesc
    cuTexObjectCreate cuTexObjectDestroy cuTexObjectGetResourceDesc cuCtxGetCurrent cuCtxSetCurrent
}
