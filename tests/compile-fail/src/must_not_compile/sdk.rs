//! What a backend's safe code must not do.

macro_rules! program {
    ($($lines:tt)*) => {
        stringify!(
            use hotbay_plugin_api::*;

            fn case(
                (offer, ownership, allocation): (Offer<'_>, Ownership, Allocation),
                (raw, start): (abi::Allocation, std::ptr::NonNull<u8>),
                mut memory: HostMemory,
            ) {
                $($lines)*
            }
        )
    };
}

// Only the SDK, or `unsafe` code, can vouch for an address or for who owns it.
cases! {
    program;

    forged_offer: E0451 {
        allowed { let forged = offer; }
        refused { let forged = Offer { raw: &raw, ..offer }; }
    }
    clone_of_an_offer: E0277 {
        allowed { Clone::clone(&offer.address()); }
        refused { Clone::clone(&offer); }
    }
    forged_ownership: E0451 {
        allowed { let forged = ownership; }
        refused { let forged = Ownership { is_ours: true, ..ownership }; }
    }
    default_ownership: E0277 {
        allowed { let forged: bool = Default::default(); }
        refused { let forged: Ownership = Default::default(); }
    }
    clone_of_an_ownership: E0277 {
        allowed { Clone::clone(&ownership.is_ours()); }
        refused { Clone::clone(&ownership); }
    }
    forged_host_address: E0423 {
        allowed { unsafe { HostAddress::new(start) }; }
        refused { HostAddress(start); }
    }
    safe_host_address: E0133 {
        allowed { unsafe { HostAddress::new(start) }; }
        refused { HostAddress::new(start); }
    }
    forged_allocation: E0423 {
        allowed { let forged = allocation; }
        refused { let forged = Allocation(raw); }
    }
    safe_allocation: E0133 {
        allowed { unsafe { Allocation::new("free", 8, 8, MemoryKind::Device) }; }
        refused { Allocation::new("free", 8, 8, MemoryKind::Device); }
    }
    forged_arguments: E0624 {
        allowed { let forged: Option<Args<'_, ()>> = None; }
        refused { let forged: Option<Args<'_, ()>> = unsafe { Args::new(&[]) }; }
    }
    bytes_kept_across_a_commit: E0502 {
        allowed { let bytes = memory.bytes().to_vec(); }
        refused { let bytes = memory.bytes(); }
        after { memory.commit(ownership); let first = bytes[0]; }
    }
}

/// A backend whose `keep` takes only what may outlive a call.
macro_rules! backend {
    ($($lines:tt)*) => {
        stringify!(
            use hotbay_plugin_api::*;
            use std::time::Duration;

            struct Acme;

            fn keep(_: impl Sized + 'static) -> Result<()> {
                Ok(())
            }

            impl Streams for Acme {
                type Stream = ();
                type Event = ();
                fn create_stream(&self, _: u32) -> Result<()> { loop {} }
                fn wait_stream(&self, _: &mut (), _: Duration) -> Result<Progress> { loop {} }
                fn record(&self, _: &mut ()) -> Result<()> { loop {} }
                fn order_after(&self, _: &mut (), _: &()) -> Result<()> { loop {} }
                fn wait_event(&self, _: &(), _: Duration) -> Result<Progress> { loop {} }
            }

            macro_rules! memory_except_upload {
                () => {
                    type Buffer = u64;
                    fn alloc(&self, _: AllocRequest) -> Result<u64> { loop {} }
                    fn download(&self, _: &mut (), _: At, _: &mut [u8]) -> Result<()> { loop {} }
                    fn copy(&self, _: &mut (), _: At, _: At, _: usize) -> Result<()> { loop {} }
                    fn fill(&self, _: &mut (), _: At, _: &[u8], _: usize) -> Result<()> { loop {} }
                };
            }

            macro_rules! memory {
                () => {
                    impl Memory for Acme {
                        memory_except_upload!();
                        fn upload(&self, _: &mut (), _: &[u8], _: At) -> Result<()> { loop {} }
                    }
                };
            }

            type At<'a> = Span<'a, u64>;

            $($lines)*

            fn main() {}
        )
    };
}

// What the host lends for one call cannot be kept.
cases! {
    backend;

    span_after_the_call: E0521 {
        before { fn queue(to: At<'_>) -> Result<()> }
        allowed { { keep(to.offset) } }
        refused { { keep(to) } }
        after { memory!(); }
    }
    span_declared_to_outlive_the_call: E0308 {
        allowed { type To<'a> = At<'a>; }
        refused { type To<'a> = At<'static>; }
        after {
            impl Memory for Acme {
                memory_except_upload!();
                fn upload(&self, _: &mut (), _: &[u8], _: To<'_>) -> Result<()> { loop {} }
            }
        }
    }
    arguments_after_the_call: E0521 {
        before { fn queue(args: Args<'_, u64>) -> Result<()> }
        allowed { { keep(args.len()) } }
        refused { { keep(args) } }
        after { memory!(); }
    }
    one_argument_after_the_call: E0521 {
        before { fn queue(mut args: Args<'_, u64>) -> Result<()> }
        allowed { { keep(args.next().is_some()) } }
        refused { { keep(args.next()) } }
        after { memory!(); }
    }
    arguments_declared_to_outlive_the_call: E0308 {
        before { memory!(); }
        allowed { type Given<'a> = Args<'a, u64>; }
        refused { type Given<'a> = Args<'static, u64>; }
        after {
            impl Kernels for Acme {
                type Kernel = ();
                fn compile(&self, _: u32, _: &KernelSource) -> Result<()> { loop {} }
                fn launch(&self, _: &mut (), _: &(), _: &Launch, _: Given<'_>) -> Result<()> {
                    loop {}
                }
            }
        }
    }
    offer_after_the_call: E0521 {
        before { fn adopt(offer: Offer<'_>) -> Result<()> }
        allowed { { keep(offer.address()) } }
        refused { { keep(offer) } }
        after { memory!(); }
    }
}

// The SDK gives an `Offer` or an `Ownership` only to an implementation of `Handover`.
cases! {
    backend;

    safe_handover: E0200 {
        before { memory!(); }
        allowed { unsafe impl Handover for Acme }
        refused { impl Handover for Acme }
        after {
            {
                fn describe(&self, _: &u64) -> Result<Allocation> { loop {} }
                fn adopt(&self, _: u32, _: Offer<'_>) -> Result<u64> { loop {} }
                fn commit(&self, _: &mut u64, _: Ownership) {}
            }
        }
    }
}
