fn main() -> std::process::ExitCode {
    keep_freed_memory();
    abreast::cli::main()
}

/// By default glibc gives every large buffer back to the kernel, and each batch then pays for fresh pages.
#[allow(unsafe_code)]
fn keep_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: these calls only set the allocator's thresholds, and no other thread is running yet.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 8 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 64 << 20);
    }
}
