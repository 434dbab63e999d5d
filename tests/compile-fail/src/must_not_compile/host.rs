//! What a program must not do with buffers, views and leases.

macro_rules! program {
    ($($lines:tt)*) => {
        stringify!(
            use hotbay::*;

            fn case(
                (stream, kernel, source): (&Stream, &Kernel, &KernelSource),
                (mut a, mut b, mut c): (Buffer<f32>, Buffer<f32>, Buffer<f32>),
            ) -> Result<()> {
                $($lines)*
                Ok(())
            }
        )
    };
}

// An output never overlaps an input, or another output.
cases! {
    program;

    add_into_its_input: E0502 {
        allowed { stream.add(&a, &b, &mut c)?; }
        refused { stream.add(&a, &b, &mut a)?; }
    }
    mul_into_its_input: E0502 {
        allowed { stream.mul(&a, &b, &mut c)?; }
        refused { stream.mul(&a, &b, &mut b)?; }
    }
    axpy_into_its_input: E0502 {
        allowed { stream.axpy(2.0, &a, &mut b)?; }
        refused { stream.axpy(2.0, &a, &mut a)?; }
    }
    sum_into_its_input: E0502 {
        allowed { stream.sum(&a, &mut b)?; }
        refused { stream.sum(&a, &mut a)?; }
    }
    max_into_its_input: E0502 {
        allowed { stream.max(&a, &mut b)?; }
        refused { stream.max(&a, &mut a)?; }
    }
    matmul_into_its_input: E0502 {
        allowed { stream.matmul(Matmul::new(1, 1, 1), &a, &b, &mut c)?; }
        refused { stream.matmul(Matmul::new(1, 1, 1), &a, &b, &mut a)?; }
    }
    copy_within_a_buffer: E0502 {
        allowed { stream.copy(a.slice(..1)?, b.slice_mut(1..)?)?; }
        refused { stream.copy(a.slice(..1)?, a.slice_mut(1..)?)?; }
    }
    copy_within_a_mutable_slice: E0502 {
        before { let (mut from, mut other) = (a.slice_mut(..)?, b.slice_mut(..)?); }
        allowed { stream.copy(&from, &mut other)?; }
        refused { stream.copy(&from, &mut from)?; }
    }
    kernel_input_as_output: E0502 {
        allowed { stream.run(kernel, 1, args![&a, &mut b])?; }
        refused { stream.run(kernel, 1, args![&a, &mut a])?; }
    }
    kernel_output_twice: E0499 {
        allowed { stream.run(kernel, 1, args![&mut a, &mut b])?; }
        refused { stream.run(kernel, 1, args![&mut a, &mut a])?; }
    }
    shared_buffer_as_output: E0277 {
        allowed { stream.fill(&mut a, 0.0_f32)?; }
        refused { stream.fill(&a, 0.0_f32)?; }
    }
    shared_slice_as_output: E0277 {
        allowed { stream.fill(a.slice_mut(..)?, 0.0_f32)?; }
        refused { stream.fill(a.slice(..)?, 0.0_f32)?; }
    }
}

// Nothing that allows a write can be duplicated.
cases! {
    program;

    copy_of_a_mutable_slice: E0382 {
        allowed { let slice = a.slice(..)?; }
        refused { let slice = a.slice_mut(..)?; }
        after { let twice = (slice, slice); }
    }
    clone_of_a_mutable_slice: E0277 {
        allowed { Clone::clone(&a.slice(..)?); }
        refused { Clone::clone(&a.slice_mut(..)?); }
    }
    clone_of_a_buffer: E0277 {
        allowed { Clone::clone(stream); }
        refused { Clone::clone(&a); }
    }
    clone_of_an_argument: E0277 {
        allowed { Clone::clone(&Extent::from(1)); }
        refused { Clone::clone(&Arg::from(&mut a)); }
    }
    clone_of_a_mutable_view: E0277 {
        allowed { Clone::clone(&a.view_mut()?[0]); }
        refused { Clone::clone(&a.view_mut()?); }
    }
}

// The host's references to a buffer's elements exclude the device's work on them.
cases! {
    program;

    write_during_a_view: E0502 {
        before { let view = a.view()?; }
        allowed { stream.copy(&a, &mut b)?; }
        refused { stream.copy(&b, &mut a)?; }
        after { let first = view[0]; }
    }
    write_through_a_view: E0594 {
        allowed { a.view_mut()?[0] = 1.0; }
        refused { a.view()?[0] = 1.0; }
    }
    read_during_a_mutable_view: E0502 {
        before { let mut view = a.view_mut()?; }
        allowed { stream.download(&b)?; }
        refused { stream.download(&a)?; }
        after { view[0] = 1.0; }
    }
    write_during_a_mutable_view: E0499 {
        before { let mut view = a.view_mut()?; }
        allowed { stream.fill(&mut b, 0.0)?; }
        refused { stream.fill(&mut a, 0.0)?; }
        after { view[0] = 1.0; }
    }
}

// Nothing outlives the memory that it refers to.
cases! {
    program;

    view_after_its_buffer: E0505 {
        before { let view = a.view()?; }
        allowed { drop(b); }
        refused { drop(a); }
        after { let first = view[0]; }
    }
    mutable_view_after_its_buffer: E0505 {
        before { let mut view = a.view_mut()?; }
        allowed { drop(b); }
        refused { drop(a); }
        after { view[0] = 1.0; }
    }
    elements_after_their_view: E0505 {
        before { let (view, other) = (a.view()?, b.view()?); let elements: &[f32] = &view; }
        allowed { drop(other); }
        refused { drop(view); }
        after { let first = elements[0]; }
    }
    slice_after_its_buffer: E0505 {
        before { let slice = a.slice(..)?; }
        allowed { drop(b); }
        refused { drop(a); }
        after { stream.download(slice)?; }
    }
    mutable_slice_after_its_buffer: E0505 {
        before { let slice = a.slice_mut(..)?; }
        allowed { drop(b); }
        refused { drop(a); }
        after { stream.fill(slice, 0.0)?; }
    }
    lease_after_its_closure: E0521 {
        before { let mut kept = None; }
        allowed { unsafe { stream.lease(args![&a], |lease| kept = Some(lease.stream())) }?; }
        refused { unsafe { stream.lease(args![&a], |lease| kept = Some(lease)) }?; }
    }
    clone_of_a_lease: E0277 {
        allowed { unsafe { stream.lease(args![&a], |lease| Clone::clone(&lease.stream())) }?; }
        refused { unsafe { stream.lease(args![&a], |lease| Clone::clone(lease)) }?; }
    }
}

// Code that the host cannot check needs `unsafe`.
cases! {
    program;

    safe_compile: E0133 {
        allowed { unsafe { stream.context().compile(source) }?; }
        refused { stream.context().compile(source)?; }
    }
    safe_compile_async: E0133 {
        allowed { let task = unsafe { stream.context().compile_async(source) }; }
        refused { let task = stream.context().compile_async(source); }
    }
    safe_lease: E0133 {
        allowed { unsafe { stream.lease(args![&a], |_| ()) }?; }
        refused { stream.lease(args![&a], |_| ())?; }
    }
}
