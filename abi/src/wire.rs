//! Support for structures that are copied between the Sentry and guest memory.

/// Declares `#[repr(C)]` structures that can be copied to and from guest memory.
/// Padding must be spelled out, so that no stray byte of the Sentry's reaches a guest.
#[macro_export]
macro_rules! wire_structs {
    ($($item:item)*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[derive(::zerocopy::FromBytes, ::zerocopy::IntoBytes, ::zerocopy::Immutable, ::zerocopy::KnownLayout)]
        #[repr(C)]
        $item
    )*};
}
