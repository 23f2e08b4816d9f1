//! The `cloison` command. The same binary is the supervisor, the Sentry and the gofers.

fn main() {
    #[cfg(target_feature = "crt-static")]
    use_built_in_name_services();
    cloison::cli::main()
}

/// A static glibc would load the host's other NSS modules, and crash on those of another release.
#[cfg(target_feature = "crt-static")]
fn use_built_in_name_services() {
    unsafe extern "C" {
        fn __nss_configure_lookup(
            database: *const libc::c_char,
            services: *const libc::c_char,
        ) -> libc::c_int;
    }
    for (database, services) in [(c"hosts", c"files dns"), (c"passwd", c"files")] {
        // SAFETY: both are C strings, and no other thread runs yet.
        unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
    }
}
