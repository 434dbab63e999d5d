/// Defines cases. `$program` is a macro that wraps a case's lines in a whole program.
macro_rules! cases {
    ($program:ident; $(
        $name:ident: $code:ident {
            $(before { $($before:tt)* })?
            allowed { $($allowed:tt)* }
            refused { $($refused:tt)* }
            $(after { $($after:tt)* })?
        }
    )*) => {$(
        mod $name {
            #[doc = concat!(
                "```no_run\n",
                $program!($($($before)*)? $($allowed)* $($($after)*)?),
                "\n```",
            )]
            struct Allowed;

            #[doc = concat!(
                "```compile_fail,", stringify!($code), "\n",
                $program!($($($before)*)? $($refused)* $($($after)*)?),
                "\n```",
            )]
            struct Refused;
        }
    )*};
}

mod host;
mod sdk;
