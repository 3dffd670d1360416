name: asrun
description: Verify that a training run did what it was configured to do
inputs:
  directory:
    description: The run's directory, or its URL
    required: true
  strict:
    description: Whether to fail on a setting that could not be confirmed
    default: "false"
  options:
    description: More options of `manifest verify`, one on each line, such as --policy=release.toml
    default: ""
  packages:
    description: More packages to install, one on each line, such as s3fs for a bucket
    default: ""
  artifact-name:
    description: The name under which the reports are uploaded. If it is empty, they are not
    default: asrun-report
outputs:
  status:
    description: pass, fail, or error if the run could not be judged
    value: ${{ steps.verify.outputs.status }}
  manifest-digest:
    description: The digest that `manifest verify --expect` takes
    value: ${{ steps.verify.outputs.manifest-digest }}
  reports:
    description: The folder with report.html, report.md, report.json, report.sarif and report.xml
    value: ${{ steps.verify.outputs.reports }}
runs:
  using: composite
  steps:
    - name: Install asrun
      shell: bash
      env:
        PACKAGES: ${{ inputs.packages }}
      run: |
        packages=("${GITHUB_ACTION_PATH}[data,remote,sign]")
        while read -r line; do [ -z "$line" ] || packages+=("$line"); done <<<"$PACKAGES"
        python3 -m venv "$RUNNER_TEMP/asrun"
        "$RUNNER_TEMP/asrun/bin/python" -m pip install -q "${packages[@]}"
    - name: Verify the run
      id: verify
      shell: bash
      env:
        DIRECTORY: ${{ inputs.directory }}
        STRICT: ${{ inputs.strict }}
        OPTIONS: ${{ inputs.options }}
      run: |
        reports=$(mktemp -d "$RUNNER_TEMP/asrun-reports.XXXXXX")
        options=(--report="$reports"/report.{html,md,json,sarif,xml})
        case "$STRICT" in
          true) options+=(--strict) ;;
          false) ;;
          *) echo "error: strict must be true or false" >&2 && exit 2 ;;
        esac
        while read -r line; do [ -z "$line" ] || options+=("$line"); done <<<"$OPTIONS"
        code=0
        "$RUNNER_TEMP/asrun/bin/python" -I -m asrun verify "${options[@]}" -- "$DIRECTORY" || code=$?
        statuses=(pass fail error)
        echo "status=${statuses[code]:-error}" >>"$GITHUB_OUTPUT"
        if [ -f "$reports/report.json" ]; then
          cat "$reports/report.md" >>"$GITHUB_STEP_SUMMARY"
          echo "reports=$reports" >>"$GITHUB_OUTPUT"
          "$RUNNER_TEMP/asrun/bin/python" -I - "$reports/report.json" >>"$GITHUB_OUTPUT" <<'END'
        import json, sys
        reports = [json.loads(line) for line in open(sys.argv[1])]
        print(f"manifest-digest={len(reports) == 1 and reports[0]['manifest_digest'] or ''}")
        END
        fi
        exit "$code"
    - name: Upload the reports
      if: ${{ !cancelled() && inputs.artifact-name != '' && steps.verify.outputs.reports != '' }}
      uses: actions/upload-artifact@v4
      with:
        name: ${{ inputs.artifact-name }}
        path: ${{ steps.verify.outputs.reports }}
