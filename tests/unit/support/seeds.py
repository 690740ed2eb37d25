"""The command line of a sweep over seeds."""

import argparse


def make_seed_parser(description, device_help="by default, the best one present", targets=True):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("start", type=int, help="the first seed")
    parser.add_argument("stop", type=int, help="one past the last seed")
    parser.add_argument("--device", help=device_help)
    if targets:
        parser.add_argument("--target", help="schedules other than the device's own, such as opencl-gpu")
    return parser
